"""Files that jobs share through a framework's defaults, or through native code."""

from file_sharing import run_pairs

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "true"}
HARMLESS = """
    def inductors_best_config(me):
        from torch._inductor.remote_cache import LocalAutotuneCache
        from torch._inductor.runtime.runtime_utils import cache_dir
        path = os.path.join(cache_dir(), "ab", "kernel.best_config")
        LocalAutotuneCache("test").put(path, {"XBLOCK": 128, "time_taken_ms": 30 + me})
        yield
        assert LocalAutotuneCache("test").get(path)["time_taken_ms"] == 31

    def matplotlibs_font_list(me):
        os.environ["MPLCONFIGDIR"] = "matplotlib"
        import matplotlib.font_manager
        yield

    def _tokenize(text):
        touch(f"tokenizing{JOB}")
        wait_for(f"tokenizing{JOB ^ 1}")  # so that neither finds the other's result
        return text.split()

    def joblibs_memory(me):
        import joblib
        tokenize = joblib.Memory("memory", verbose=0).cache(_tokenize)
        yield
        touch("joblibs_memory-2-0")  # the second job does not wait for its turn
        tokenize("a b")
        yield
        tokenize("a b")

    def pretrained_model_saved_by_each(me):
        import transformers
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
        transformers.GPT2Model(config).save_pretrained("base")
        yield
        transformers.GPT2Model.from_pretrained("base")

    def statistics_saved_by_numpy(me):
        import numpy
        numpy.savez("statistics.npz", mean=numpy.zeros(3))
        yield
        numpy.load("statistics.npz")["mean"]
"""


def test_lightnings_default_folder_is_named_and_a_replaced_safetensors_file_makes_its_job_suspect(app):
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
        wait_for("saved1")
        return int(load_file("model.safetensors")["job"])
    """
    output = app.write(task, top=top, torch=True).run("+x=0,1", n_jobs=2, code=1)
    assert output.count(f"both write {app.folder}/lightning_logs/version_0. ") == 1
    assert f"Job 0 (+x=0) has written {app.folder}/model.safetensors, and read it back" in output
    assert app.statuses() == ["suspect", "done"]


def test_harmless_ways_in_which_libraries_share_files(app):
    ways, suspect, named = run_pairs(app, HARMLESS, env={"TORCHINDUCTOR_CACHE_DIR": "scratch/inductor", **OFFLINE})
    assert (len(ways), suspect, named) == (5, [], [])
