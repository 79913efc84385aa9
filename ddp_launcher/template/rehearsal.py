"""Work that every rank would otherwise do for the first time."""


def rehearse() -> None:
    from omegaconf import OmegaConf

    import ddp_launcher.rank.main  # noqa: F401

    # The interpolation parser builds its tables as it goes, and YAML compiles its patterns.
    config = OmegaConf.create({"a": {"b": "x"}, "c": "${a.b}/${a.b}.log", "d": "${oc.select:a.b,1}", "e": [1.5]})
    OmegaConf.to_yaml(config, resolve=True)
