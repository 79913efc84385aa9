"""The page of a sweep with `for_each` opens with the table of its winners."""

from report.stored_sweep import write_sweep


def test_the_table_of_winners_comes_first_and_users_text_stays_text(tmp_path, read):
    cells = {("method='<i>a'", "data=x"): 1, ("method=b", "data=x"): 2, ("method=b", "data=y"): 3}
    jobs = [
        {"overrides": list(cell), "value": value, "trial": {"search": "s", "cell": list(cell)}}
        for cell, value in cells.items()
    ]
    write_sweep(tmp_path, jobs, ["minimize"], for_each=["method", "data"])
    reader = read(tmp_path, height=500)
    assert reader.texts("main > :first-child th") == ["method", "x", "y", "<i>a", "b"]
    assert reader.texts("#paper b") == ["1.000"] and "these tuned configs" in reader.texts("#paper p")[0]
