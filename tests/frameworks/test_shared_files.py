"""Files that jobs share through a framework's defaults, or through native code."""


def test_lightnings_default_folder_is_named_and_a_replaced_safetensors_file_fails_its_job(app):
    top = """
        import lightning
        from safetensors.torch import load_file, save_file

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(1))
            def training_step(self, batch):
                return (self.weight * batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
    """
    task = """
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, enable_progress_bar=False)
        trainer.logger.version; touch(f"chosen{JOB}"); wait_for("chosen0", "chosen1")  # as when they start together
        JOB and wait_for("saved0")
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(2, 1)))
        save_file({"job": torch.tensor(JOB)}, "model.safetensors")
        touch(f"saved{JOB}")
        while "model.safetensors" not in os.popen("cat output-*").read(): time.sleep(0.05)
        return int(load_file("model.safetensors")["job"])
    """
    output = app.write(task, top=top, torch=True).run("+x=0,1", n_jobs=2, code=1)
    assert output.count(f"both write {app.folder}/lightning_logs/version_0. ") == 1
    assert app.values() == [None, 1] and "model.safetensors" in app.records()[0]["failure"]
