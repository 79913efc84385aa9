"""The short cuts in composing leave no trace in the task."""


def test_the_task_meets_no_stand_in_and_may_store_and_compose_configs(app):
    app.write(
        """
        hydra.core.config_store.ConfigStore.instance().store(group="late", name="one", node={"n": 1})
        note(seen=[type(cfg).__deepcopy__.__module__, hydra.compose(overrides=["+late=one"]).late.n])
        """
    )
    app.run(nproc_per_node=2)
    assert app.facts("seen") == [["omegaconf.dictconfig", 1]] * 2


def test_a_schema_module_that_only_the_guard_imports(app):
    app.file(
        "schema.py",
        """
        import dataclasses
        from hydra.core.config_store import ConfigStore
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("biggest", max)
        store = ConfigStore.instance()
        @dataclasses.dataclass
        class Model:
            depth: int = "${biggest:1,2}"
        store.store(group="model", name="base", node=Model)
        """,
    )
    app.write("return cfg.model.depth", guard="import schema").run("+model=base")
    assert app.values() == [2]
