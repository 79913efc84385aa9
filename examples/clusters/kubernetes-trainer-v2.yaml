# NOT RUN ON A REAL CLUSTER. What is tested is plain processes on two hosts, with the PET_* variables that
# Kubeflow Trainer v2 gives these pods.
#
#   kubectl create secret generic ddp-launcher --from-literal=key="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes-trainer-v2.yaml
#
# The volumes are in a runtime of their own, since a TrainJob's way to add them changed in Trainer 2.2.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ddp-launcher
  labels: { trainer.kubeflow.org/framework: torch }
spec:
  mlPolicy:
    numNodes: 1
    torch: {} # sets the PET_* variables
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: { trainer.kubeflow.org/trainjob-ancestor-step: trainer }
            spec:
              backoffLimit: 0 # a pod that starts again cannot join a running sweep
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 45 # more than hydra.launcher.grace_s
                  containers:
                    - name: node
                      image: your-training-image
                      env:
                        - name: DDP_LAUNCHER_KEY
                          valueFrom:
                            secretKeyRef: { name: ddp-launcher, key: key }
                      volumeMounts:
                        - { name: results, mountPath: /results }
                        - { name: shm, mountPath: /dev/shm }
                  volumes:
                    - name: results
                      persistentVolumeClaim: { claimName: your-results }
                    - name: shm # the default 64 MB is too little for NCCL and DataLoader workers
                      emptyDir: { medium: Memory, sizeLimit: 8Gi }
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: sweep
spec:
  runtimeRef: { kind: TrainingRuntime, name: ddp-launcher }
  trainer:
    command: [python, train.py, -m, hydra/launcher=ddp, hydra.sweep.dir=/results/sweep, "lr=0.1,0.01"]
    numNodes: 2
    numProcPerNode: 2
    resourcesPerNode:
      limits: { nvidia.com/gpu: 2 }
