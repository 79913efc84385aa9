# NOT RUN ON A REAL CLUSTER. What is tested is plain processes on two hosts, with the PET_* variables that
# Kubeflow's Training Operator v1 gives these pods. For Trainer v2, see kubernetes-trainer-v2.yaml.
#
#   kubectl create secret generic ddp-launcher --from-literal=key="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: sweep
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          terminationGracePeriodSeconds: 45 # more than hydra.launcher.grace_s
          containers:
            - name: pytorch
              image: your-training-image
              command: [python, train.py, -m, hydra/launcher=ddp, hydra.sweep.dir=/results/sweep, "lr=0.1,0.01"]
              env:
                - name: DDP_LAUNCHER_KEY
                  valueFrom:
                    secretKeyRef: { name: ddp-launcher, key: key }
              resources:
                limits: { nvidia.com/gpu: 2 }
              volumeMounts:
                - { name: results, mountPath: /results }
                - { name: shm, mountPath: /dev/shm }
          volumes:
            - name: results
              persistentVolumeClaim: { claimName: your-results }
            - name: shm # the default 64 MB is too little for NCCL and DataLoader workers
              emptyDir: { medium: Memory, sizeLimit: 8Gi }
    Worker: *replica
