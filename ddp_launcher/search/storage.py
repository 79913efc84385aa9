"""Opening the study, in memory or in `hydra.sweeper.storage`."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from ddp_launcher.errors import LauncherError
from ddp_launcher.search.failed_trials import FailuresAsWorst
from ddp_launcher.search.settings import SearchSettings, build_sampler, seed_of


def open_study(settings: SearchSettings, search_id: str, cell: Sequence[str]) -> tuple[FailuresAsWorst, optuna.Study]:
    directions: Any = settings.direction
    sampler, verbosity = build_sampler(settings, 0), optuna.logging.get_verbosity()
    if not settings.storage:  # Optuna would log the name of each study, which nobody can look up
        optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        storage: Any = FailuresAsWorst(optuna.storages.get_storage(settings.storage), directions)
        end = f" {' '.join(cell)}" if cell else ""  # each cell has a study of its own
        name = (
            settings.study_name + end
            if settings.study_name
            else _default_name(storage, search_id, seed_of(settings), end)
        )
        study = optuna.create_study(
            storage=storage,
            study_name=name,
            sampler=sampler,
            pruner=settings.pruner,
            directions=directions,
            load_if_exists=True,
        )
    except Exception as error:  # the message leaves out the URL, which may hold a password
        if isinstance(error, AssertionError) and not str(error):  # all that Optuna 2.10 says of SQLAlchemy 2
            raise LauncherError(
                f"hydra.sweeper.storage cannot be opened: Optuna {optuna.__version__} does not work with SQLAlchemy 2. "
                "Upgrade Optuna, or pip install 'sqlalchemy<2'."
            ) from None
        raise LauncherError(
            f"hydra.sweeper.storage cannot be opened: {error}. Use a database's URL, such as sqlite:///study.db."
        ) from None
    finally:
        optuna.logging.set_verbosity(verbosity)
    if (stored := [direction.name.lower() for direction in study.directions]) != settings.direction:
        raise LauncherError(
            f"The study {name} in hydra.sweeper.storage has the direction {','.join(stored)}. "
            "Use that hydra.sweeper.direction, or another study_name."
        )
    earlier = study.user_attrs.get("metric", settings.metric)
    if earlier != settings.metric and study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED)):
        raise LauncherError(
            f"The study {name} in hydra.sweeper.storage has the metric {','.join(earlier) or 'null'}. "
            "Use that hydra.sweeper.metric, or another study_name."
        )
    study.set_user_attr("metric", settings.metric)
    return storage, study


def _default_name(storage: BaseStorage, search_id: str, seed: int | None, end: str) -> str:
    """Hyperband chooses a trial's bracket from the study's name, so a seeded search needs a fixed name to repeat."""

    def searches_in(name: str) -> set[str | None]:
        try:
            trials = storage.get_all_trials(storage.get_study_id_from_name(name), deepcopy=False)
        except KeyError:
            return set()
        return {trial.user_attrs.get("search") for trial in trials}

    own, seeded = f"search-{search_id}{end}", f"search-seed-{seed}{end}"
    return own if seed is None or searches_in(own) or searches_in(seeded) - {search_id, None} else seeded
