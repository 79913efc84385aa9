"""Jobs that use one path, by mistake or on purpose."""

from file_sharing import run_pairs

HARMLESS = """
    import csv, fcntl, filelock, pickle, shutil, sqlite3, tarfile, tempfile

    def features_renamed_into_place(me):
        torch.save(torch.arange(10), private := f"features.{os.getpid()}.tmp")
        os.replace(private, "features.pt")
        yield
        torch.load("features.pt")

    def equal_vocabulary(me):
        Path("vocabulary.json").write_text(json.dumps({"a": 1}))
        yield
        json.loads(Path("vocabulary.json").read_text())

    def seeded_split(me):
        torch.save(torch.randperm(100, generator=torch.Generator().manual_seed(0)), "split.pt")
        yield
        torch.load("split.pt")

    def archive_unpacked_by_each(me):
        if not me:
            with tarfile.open(private := f"data.{os.getpid()}", "w") as archive:
                archive.add("config.yaml", "data/labels.yaml")
            os.rename(private, "data.tar")
        shutil.unpack_archive("data.tar")
        yield
        Path("data/labels.yaml").read_text()

    def input_copied_to_scratch(me):
        os.makedirs("scratch", exist_ok=True)
        shutil.copy("config.yaml", "scratch")
        yield
        Path("scratch/config.yaml").read_text()

    def tokens_made_by_the_first(me):
        if not os.path.exists("tokens.pickle"):
            Path("tokens.pickle").write_bytes(pickle.dumps([1, 2, 3]))
        yield
        pickle.loads(Path("tokens.pickle").read_bytes())

    def rows_appended(me):
        with open("rows.csv", "a") as file:
            csv.writer(file).writerow([me])
        yield
        Path("rows.csv").read_text()

    def index_updated_under_a_lock(me):
        with filelock.FileLock("index.lock"):
            index = Path("index.txt")
            index.write_text((index.read_text() if index.exists() else "") + str(me))
        yield
        index.read_text()

    def counter_that_is_its_own_lock(me):
        with open("counter", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(str(me))
        yield
        Path("counter").read_text()

    def results_in_sqlite(me):
        with sqlite3.connect("results.db") as database:
            database.execute("create table if not exists results (job)")
            database.execute("insert into results values (?)", [me])
        yield
        database.execute("select * from results").fetchall()

    def scratch_file_of_one_name(me):
        Path("scratch.txt").write_text(str(me))
        Path("scratch.txt").read_text()
        os.remove("scratch.txt")
        yield

    def evaluation_of_another_jobs_checkpoint(me):
        if not me:
            checkpoint = Path(HydraConfig.get().runtime.output_dir, "last.pt")
            torch.save({"optimizer": {"param_groups": []}}, private := checkpoint.with_suffix(".tmp"))
            private.rename(checkpoint)
            os.symlink(checkpoint, "trained.pt")
        yield
        torch.load("trained.pt")

    def pretrained_weights_fetched_once(me):
        if not os.path.exists("weights.pt"):
            with tempfile.NamedTemporaryFile(dir=".", delete=False) as download:
                torch.save(torch.nn.Linear(2, 2).state_dict(), download)
            shutil.move(download.name, "weights.pt")
        yield
        torch.load("weights.pt")

    def board_rewritten_without_a_lock(me):
        board = Path("board.csv")
        board.write_text((board.read_text() if board.exists() else "") + f"{me}\\n")
        yield
        board.read_text()

    def full_checkpoint_fetched_once(me):
        if not os.path.exists("base.pt"):
            torch.save({"optimizer": {"param_groups": []}}, "base.pt")
        yield
        torch.load("base.pt")
"""


def test_harmless_ways_to_share_files(app):
    """Five more, of libraries, are in tests/frameworks. The two suspect ones look exactly like mistakes."""
    ways, suspect, named = run_pairs(app, HARMLESS)
    assert (len(ways), suspect) == (15, ["board_rewritten_without_a_lock", "full_checkpoint_fetched_once"])
    assert sorted(named) == ["board.csv", "tokens.pickle"]


def test_mistakes_are_told_from_equal_archives(app):
    mistakes = """
        def _save_with_other_head(me, name):
            torch.save({"frozen": torch.zeros(1 << 20), "head": torch.tensor(me), "more": torch.ones(1 << 20)}, name)
            yield
            torch.load(name)

        def frozen_backbone(me):
            yield from _save_with_other_head(me, "tuned.pt")

        def no_checksums(me):
            getattr(torch.serialization, "set_crc32_options", bool)(False)
            yield from _save_with_other_head(me, "unchecked.pt")

        def equal(me):
            yield from _save_with_other_head(0, "equal.pt")

        def folder_with_the_name_of_a_job(me):
            if not me:
                os.makedirs(f"ckpt/{JOB}")
                torch.save({"optimizer": {"param_groups": []}}, f"ckpt/{JOB}/last.pt")
            yield
            torch.load(f"ckpt/{JOB - me}/last.pt")

        def never_read(me):
            torch.save(me, "lost.pt")
            yield
    """
    _, suspect, named = run_pairs(app, mistakes)
    assert suspect == ["folder_with_the_name_of_a_job", "frozen_backbone", "no_checksums"]
    assert sorted(named) == ["lost.pt", "tuned.pt", "unchecked.pt"]


def test_a_suspect_job_is_told_at_once_and_runs_to_its_end(app):
    task = """
        JOB and wait_for("saved0")
        for name in ("linked/board.pt", "best.pt"):
            torch.save(JOB, HERE / name)
        touch(f"saved{JOB}")
        wait_for("saved1")
        values = [torch.load(HERE / name) for name in ("linked/board.pt", "best.pt")]
        wait_for("told")
        return values
    """
    (app.folder / "disk").mkdir()
    (app.folder / "linked").symlink_to("disk")
    app.write(task, torch=True, guard="os.chdir('disk')")
    run = app.spawn(app.run_command("", "+x=0,1", "hydra.job.chdir=true", n_jobs=2, shared_files="['linked/*.pt']"))
    run.wait_for_output(f"Job 0 (+x=0) has written {app.folder}/best.pt, and read it back after job 1")
    app.touch("told")
    assert "board.pt" not in run.wait(None).output
    assert (app.statuses(), app.values()) == (["suspect", "done"], [[1, 1], [1, 1]])


def test_a_job_that_resumes_from_another_jobs_snapshot_is_suspect(app):
    task = """
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=cfg.lr)
        if os.path.exists("snapshot.pt"):
            optimizer.load_state_dict(torch.load("snapshot.pt")["optimizer"])
        torch.save({"optimizer": optimizer.state_dict()}, "snapshot.pt")
    """
    output = app.write(task, torch=True).run("+lr=1,2", n_jobs=1, code=1)
    assert f"Job 1 (+lr=2) has loaded {app.folder}/snapshot.pt, a checkpoint of job 0" in output
    assert app.statuses() == ["done", "suspect"]
