"""Tasks made from a table, an .npz or a text file alone."""

import gzip
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from metaopt import MetaoptError, tasks
from metaopt._config import specs
from metaopt.tasks import datasets
from metaopt.tasks.from_files import reading, scaling

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 3)).astype("float32")
TEXT = "Naïve café, déjà vu.\nThe quick brown fox jumps.\n" * 30
HOUSES = pd.DataFrame(
    {
        "area": RNG.uniform(20, 3000, 200).round(2),
        "town": RNG.choice(["Århus", "Bonn", "None"], 200, p=[0.6, 0.3, 0.1]),
        "price": RNG.integers(50_000, 900_000, 200),
    }
)
CSV = HOUSES.to_csv(index=False)
TRAIN = datasets.split_rows(200)["train"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(spec, content):
    path = Path(spec.partition(":")[0])
    if isinstance(content, dict):
        np.savez(path, **content)
    elif isinstance(content, pd.DataFrame):
        content.to_csv(path, index=False)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return tasks.from_spec(specs.canonical(spec))[0]


def standard(values):
    values = np.asarray(values, float)
    return (values - np.nanmean(values)) / np.nanstd(values)


def test_a_table_is_standardised_by_its_training_rows():
    task, rows = load("t.csv", CSV), HOUSES.iloc[TRAIN]
    expected = [standard(rows.area), *(rows.town == town for town in ("Århus", "Bonn", "None"))]
    np.testing.assert_allclose(task.data["train"]["x"], np.transpose(expected), atol=1e-6)
    np.testing.assert_allclose(task.data["train"]["y"][:, 0], standard(rows.price), atol=1e-6)
    assert tasks.describe(task) == (
        "t.csv: 160 train, 20 valid, 20 test rows; 4 features from 2 columns (1 numeric, "
        "1 categorical); target 'price': a number, standardised; mlp(hidden=(64, 64)), "
        f"batches of 64; {5 * 64 + 65 * 64 + 65:,} parameters"
    )


SPREADSHEET = HOUSES.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")


def spelled(decimal, thousands):
    marks = str.maketrans({".": decimal, ",": thousands})
    return HOUSES.map(lambda x: x if isinstance(x, str) else f"{x:,}".translate(marks))


@pytest.mark.parametrize(
    ("spec", "content"),
    [
        ("t.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("t.csv", CSV.replace(",", ";")),
        ("t.csv", CSV.replace(",", ", ")),
        ("t.csv", CSV.replace("\n", ",\n")),
        ("t.csv", CSV.replace("\n", "\n\n,,\n", 5)),
        ("t.csv", unicodedata.normalize("NFD", CSV[:900]) + CSV[900:]),
        ("t.csv", HOUSES.to_csv()),
        ("t.csv:sep=comma", CSV),
        ("t.csv", SPREADSHEET),
        ("t.csv", CSV.replace("\n", ",\n", 1)),
        ("t.parquet:drop=c", HOUSES.assign(c=HOUSES.town.astype("category")).to_parquet()),
        ("t.jsonl:drop=c", HOUSES.assign(c=[[1]] * 200).to_json(orient="records", lines=True)),
        ("t.csv", HOUSES.to_csv(index=False, decimal=",")),
        ("t.csv", spelled(",", ".").to_csv(index=False, sep=";")),
        ("t.csv", spelled(",", "\u00a0").to_csv(index=False, sep=";")),
        ("t.csv", spelled(".", ",")),
        ("t.tsv", spelled(".", "'").to_csv(index=False, sep="\t")),
        ("t.jsonl", spelled(",", ".").to_json(orient="records", lines=True)),
        ("t.parquet", spelled(".", ",").to_parquet()),
        ("t.csv", SPREADSHEET.replace("area", "area, net, in m²")),
        ("t.csv", HOUSES.assign(town=HOUSES.town + "\nnorth").to_csv(index=False)),
        ("t.csv:quotes=false", CSV.replace("Bonn", '"Bonn')),
        ("t.csv", HOUSES.set_axis(range(3), axis=1)),
        ("t.csv", CSV + "Source: the land registry\n"),
        ("t.csv", f"{CSV}{HOUSES.area.sum()},Total,\n"),
        ("t.csv:missing=-999", f"{CSV}1,Bonn,-999.0\n"),
        ("t.csv:encoding=utf-8", "\ufeff" + HOUSES.to_csv()),
        ("t.txt:format=csv,sep=space", CSV.replace(",", "  ")),
        ("t.csv:decimal=comma", SPREADSHEET),
        ("t.csv:decimal=',',sep=;,skip=2", "Houses;;\r\n;;\r\n" + SPREADSHEET),
        ("t.csv:thousands=comma", HOUSES.assign(price=HOUSES.price.map("{:,}".format))),
        ("t.csv:encoding=cp1252", CSV.encode("cp1252")),
        ("t.csv:header=false", HOUSES.to_csv(index=False, header=False)),
        ("t.csv:footer=1", f"{CSV}1,Total,{HOUSES.price.sum()}\n"),
        ("t.csv:target=price", HOUSES[["price", "area", "town"]]),
        (
            "t.csv:target=007,drop=(1.10,x)",
            HOUSES.assign(x=X[:200, 0], z=X[:200, 1]).rename(columns={"price": "007", "z": "1.10"}),
        ),
        ("t.csv:target=(price,price)", CSV),
        ("t.parquet", HOUSES.set_index(["area", "town"]).to_parquet()),
        ("t.parquet", HOUSES.set_axis(HOUSES.index[::-1] ** 2).to_parquet()),
        ("t.csv.gz", gzip.compress(CSV.encode())),
        ("t.tsv", CSV.replace(",", "\t")),
        ("t.txt:format=tsv,encoding=utf-16", CSV.replace(",", "\t").encode("utf-16")),
        ("t.jsonl", HOUSES.to_json(orient="records", lines=True)),
        ("t.parquet", HOUSES.astype({"town": "category", "price": "Int64"}).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_table_reads_as_its_clean_form(spec, content):
    assert load(spec, content).data_digest() == load("clean.csv", CSV).data_digest()


def with_cell(column, value):
    return HOUSES.astype(object).assign(
        **{column: HOUSES[column].astype(object).mask(HOUSES.index == 6, value)}
    )


@pytest.mark.parametrize(
    ("spec", "content", "message"),
    [
        ("t.csv", "Houses\n" + CSV, "skip=N"),
        ("t.csv", "Houses sold in 2024\n" + CSV, "skip=N"),
        ("t.csv", "Houses,,\n" + CSV, "no name for column 2.*skip=N"),
        ("t.csv", "sep=,\n" + CSV, "skip=N"),
        ("t.csv", CSV + "1,2,3,4\n", "Line 202 .* has 4 cells, and its header has 3"),
        ("t.csv:sep=comma", CSV + "1,2,3,4\n", "Line 202 .* has 4 cells, and its header has 3"),
        ("t.csv", HOUSES.to_csv(index=False, header=False), "header=false"),
        ("t.csv", "a;b\n" + "987;1\n1.234;2\n" * 50, "line 3 has '1.234'.* two ways.*decimal="),
        ("t.csv", "a;b\n" + "987;1\n" * 5000 + "1.234;2\n", "line 5,002 has '1.234'.* two ways"),
        ("t.csv", "a;b\n" + "987;1\n1,234;2\n" * 50, "'1,234'.* two ways"),
        ("t.jsonl", '{"a": "987", "b": 1}\n{"a": "1.234", "b": 2}\n' * 50, "two ways"),
        ("t.csv:decimal=comma", CSV, "line 2 has .*decimal comma"),
        ("t.csv", with_cell("area", "12,5"), "line 8 has '12,5'"),
        ("t.csv", CSV.replace("town", "town,state"), "Most rows .* fewer cells"),
        ("t.jsonl", '{"a": 1, "b": 2}\n{"a": 1, "b"\n', "line 2 is not a JSON record"),
        ("t.csv:thousands=comma", SPREADSHEET, "line 2 has .*decimal point"),
        ("t.jsonl", '{"b": 1, "y": 1}\n{"a": 1, "b": 2, "y": 2}\n' * 99, "target=KEY"),
        ("t.csv", CSV + CSV, "Line 202 .* repeats its header"),
        ("t.csv", f"{CSV}1,Total,{HOUSES.price.sum()}\n", "is a total.*footer=1"),
        ("t.csv", with_cell("area", "#DIV/0!"), "'area'.* line 8 has '#DIV/0!'.*missing="),
        ("t.csv", with_cell("area", "inf"), "line 8 .* is infinite"),
        ("t.csv", HOUSES.assign(town="01/02/2024"), "01/02/2024.*date_format="),
        ("t.csv", CSV.replace("area", "price"), "several columns named 'price'"),
        ("t.csv", CSV.encode("cp1252"), "encoding=cp1252"),
        ("t.csv", CSV.encode("utf-16"), "encoding=utf-16"),
        ("t.csv", "", "is empty"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.csv", HOUSES.assign(price=3), "same in every row"),
        ("t.csv", HOUSES.assign(price=None), "0 rows with a value of 'price'"),
        ("t.csv", HOUSES.assign(price=[f"n{i}" for i in range(200)]), "too many for classes"),
        ("t.csv", HOUSES.assign(area=1, town="a"), r"no column .* area \(constant\)"),
        ("t.csv", HOUSES[:20], "batch_size=16"),
        ("t.csv:target=Price", CSV, "Did you mean price"),
        ("t.csv:targt=price", CSV, "Did you mean target"),
        ("t.csv:target=town,kind=numbers", CSV, "holds text"),
        ("t.csv:width=1e7", CSV, "width must be"),
        ("t.jsonl", '{"text": "a"}\n' * 99, "no column besides"),
        ("t.jsonl", '{"x": [1], "y": 1}\n{"x": [2], "y": 2}\n' * 99, "lists or records"),
        ("t.parquet", CSV, "Cannot read t.parquet as parquet"),
        ("a.npy", b"\x93NUMPY", "holds one array"),
        ("a.xlsx", b"PK", "is a workbook"),
        ("iris.data", CSV, "format=csv"),
        ("a.txt", b"", "is empty"),
        ("a.txt", b"short", "5 characters"),
        ("a.txt", TEXT.encode("cp1252"), "Windows-1252"),
        ("a.txt", b"plain\0text", "binary"),
        ("a.txt:target=a", TEXT, "Unknown option"),
        ("a.npz", b"", "is empty"),
        ("a.npz", {"x": X}, "named x and y, or x_train and y_train; it holds x"),
        ("a.npz", {"x": X, "y": X[:5]}, "differ in length"),
        ("a.npz", {"x": X, "y": X, "x_test": X[:, :2], "y_test": X}, "splits' rows differ"),
        ("a.npz", {"x": X[:20], "y": X[:20]}, "fewer than a batch"),
        ("a.npz", {"x": X, "y": np.array([{}] * 400)}, "y holds Python objects.*astype"),
        ("a.png", b"\x89PNG", "is not a table"),
        ("t.csv:footer=250", CSV, "no rows"),
        ("t.csv", "1,,3\n" + "1,2,3\n" * 99, "header=false"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_files_name_their_cause(spec, content, message):
    with pytest.raises(MetaoptError, match=message):
        load(spec, content)


def rows_of(task):
    return sum(len(split["y"]) for split in task.data.values())


def save(suffix, table):
    """Returns the contents of a file with that ending."""
    if suffix == "parquet":
        return table.to_parquet()
    if suffix == "jsonl":
        return table.to_json(orient="records", lines=True)
    return table.to_csv(index=False, sep="\t" if suffix == "tsv" else ",")


EVERY_FORMAT = pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])


def test_one_late_cell_settles_the_marks_of_its_whole_column():
    rent = [*range(300, 1500, 2), 1_234_567]
    text = "area;rent\n" + "".join(f"{r * 3};{r:,}\n".replace(",", ".") for r in rent)
    clean = pd.DataFrame({"area": np.multiply(rent, 3), "rent": rent})
    assert load("t.csv", text).data_digest() == load("clean.csv", clean).data_digest()


@pytest.mark.parametrize("sep", ",\t;")
@pytest.mark.parametrize(
    "quotes",
    [
        {(100, 1): '"great', (150, 1): 'screen is 15"'},
        {(100, 1): '"great', (101, 1): '15"'},
        {(100, 1): '"', (101, 1): '"'},
        {(100, 1): '"great', (150, 0): '15"'},
        {(100, 1): '"great', (150, 1): '"Bonn"'},
        {(100, 1): '"great'},
        {(100, 1): '"great" value'},
        {(5, 1): '"two\r lines"', (101, 1): '"great', (150, 1): '15"'},
    ],
)
def test_a_stray_quote_is_refused_with_its_line(quotes, sep):
    rows = [line.split(",") for line in CSV.splitlines()]
    for (row, column), cell in quotes.items():
        rows[row][column] = cell
    line = 103 if (5, 1) in quotes else 101
    with pytest.raises(MetaoptError, match=f"ine {line} .*quotes=false"):
        load("t.csv", "\n".join(map(sep.join, rows)))


def test_cells_that_span_lines_are_read_even_if_a_few_look_like_rows():
    notes = ["Fine.\nThanks", "Bad, sadly.\n\nNo, never, again"] * 99 + ["Well, yes\nand no"] * 2
    assert rows_of(load("t.csv", pd.DataFrame({"note": notes, "y": HOUSES.price}))) == 200


@pytest.mark.parametrize(("name", "suffix"), [("area", "csv"), ("price", "jsonl")])
@pytest.mark.parametrize(
    ("share", "spell"),
    [
        (0.01, lambda x: "unknown"),
        (0.9, lambda x: "-"),
        (0.3, lambda x: "abcdefghijklmnopqrstuvwxyz"[int(x) % 26] * 2),
        (0.6, lambda x: f"see note {x:.0f}"),
        (0.5, lambda x: f"<{x}"),
        (1, lambda x: f"{x}kg"),
        (1, lambda x: f"{x:.0f} square metres"),
        (1, lambda x: f"{x} m²"),
        (1, lambda x: f"USD {x:.0f}"),
        (1, lambda x: f"about {x:.1f}"),
        (1, lambda x: f"₹{x:,}"),
    ],
)
def test_numbers_among_other_text_are_refused_whatever_the_share(share, spell, name, suffix):
    column = [spell(x) if row < 200 * share else str(x) for row, x in enumerate(HOUSES[name])]
    with pytest.raises(MetaoptError, match=f"'{name}'.* not a plain number.*missing="):
        load(f"t.{suffix}", save(suffix, HOUSES.assign(**{name: column})))


def test_words_and_codes_may_hold_digits():
    letters = RNG.choice(list("ABCDEFGHIJKLMNOPQRSTUVWXYZ"), 200)
    table = pd.DataFrame(
        {
            "drive": RNG.choice(["4", "f", "r"], 200),
            "class": RNG.choice(["1st", "2nd", "3rd"], 200),
            "age": RNG.choice(["<25", "25-35", ">35"], 200),
            "store": [f"store {row % 30}" for row in range(200)],
            "rating": RNG.choice(["Good", "Average", "Total loss"], 200),
            "ticket": [
                f"{c}/{n}" if n % 3 == 0 else n for c, n in zip(letters, HOUSES.price, strict=True)
            ],
            "address": [f"{row} Main Street" for row in range(200)],
            "price": HOUSES.price,
        }
    )
    line = tasks.describe(load("t.csv", table))
    assert "42 features from 5 columns (5 categorical), without ticket (free text), address" in line


def with_summary(place, label, statistic, rows=slice(None)):
    row = HOUSES[rows][["area", "price"]].agg([statistic]).round().assign(town=label)
    return pd.concat([HOUSES[:place], row, HOUSES[place:]])[list(HOUSES)].reset_index(drop=True)


@EVERY_FORMAT
@pytest.mark.parametrize(
    ("place", "label", "statistic", "rows"),
    [
        (0, "Total", "sum", slice(None)),
        (77, "Bonn", "sum", slice(None)),
        (200, "Average", "mean", slice(None)),
        (9, "median", "median", slice(None)),
        (50, "Subtotal", "sum", slice(50)),
        (50, None, "sum", slice(50)),
        (50, "Average, south", "mean", slice(50)),
        (150, "North, total:", "sum", slice(150, None)),
    ],
)
def test_a_summary_row_is_refused_anywhere(place, label, statistic, rows, suffix):
    number = place + (2 if suffix.endswith("sv") else 1)
    with pytest.raises(MetaoptError, match=f" {number} is a total or an average"):
        load(f"t.{suffix}", save(suffix, with_summary(place, label, statistic, rows)))


COUNTERS = {
    "from 0": np.arange(200),
    "from 1001, as floats": np.arange(1001.0, 1201),
    "downwards": np.arange(200, 0, -1),
    "shuffled": RNG.permutation(200),
    "filtered": np.sort(RNG.permutation(300)[:200]),
    "with a copied row": np.r_[7, 1:200],
}


@EVERY_FORMAT
@pytest.mark.parametrize("counter", COUNTERS)
def test_a_row_counter_is_no_feature(counter, suffix):
    table = HOUSES.assign(Nr=COUNTERS[counter])[["area", "Nr", "town", "price"]]
    task = load(f"t.{suffix}", save(suffix, table))
    assert task.data_digest() == load("clean.csv", CSV).data_digest()
    assert "without Nr (row counter)" in task.dataset.about


def test_a_row_counter_is_used_only_on_request():
    table, clean = HOUSES.assign(t=range(200)), load("clean.csv", CSV)
    assert load("t.csv", table).data_digest() == clean.data_digest()
    assert "target 't'" in tasks.describe(load("t.csv:target=t", table))
    assert load("t.csv:target=price,numeric=t", table).dataset.shape == (5,)
    assert load("t.csv:target=price", HOUSES.assign(t=range(1801, 2001))).dataset.shape == (5,)
    with pytest.raises(MetaoptError, match=r"last column .* row counter.*target="):
        load("t.csv", HOUSES.assign(rank=COUNTERS["shuffled"]))


def test_a_row_counter_in_an_npz_is_no_feature():
    task = load("a.npz", {"x": np.c_[np.arange(400), X], "y": X[:, 0]})
    assert "3 features in x, without column 0 (row counter)" in tasks.describe(task)


@pytest.mark.parametrize("first", ["A1,B1,12,1", "A1,B1,1,1", "A1,B9,?,1", "A1,B1,C1,D1"])
def test_a_file_without_a_header_gets_the_advice_that_keeps_every_row(first):
    numbers = ("C{},D{}" if "C" in first else "{},{}").format
    rows = [f"A{n % 3},B{n % 2},{numbers(n % 13, n % 2)}" for n in range(99)]
    text = "\n".join([first, *rows])
    with pytest.raises(MetaoptError, match="header=false if it is data"):
        load("t.csv", text)
    assert rows_of(load("t.csv:header=false", text)) == 100


def test_a_header_or_a_cell_may_be_of_any_length():
    assert rows_of(load("t.csv", with_cell("town", "long " * 30_000))) == 200
    names = [f"{'gene' * 300}{index}" for index in range(120)]
    table = pd.DataFrame(RNG.normal(size=(10, 120)), columns=names)
    assert load("t.csv:batch_size=4", table).dataset.shape == (119,)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y %H:%M", "%d.%m.%Y", "%d %b %Y"])
def test_dates_are_read_if_only_one_form_fits_them_all(form):
    dates = pd.Timestamp("2020-01-02") + pd.to_timedelta(np.arange(200) ** 2 % 900, "D")
    clean = load("clean.csv", HOUSES.assign(town=dates))
    table = HOUSES.assign(town=dates.strftime(form))
    assert load("t.csv", table).data_digest() == clean.data_digest()


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (CSV, "format=csv"),
        (CSV.replace(",", ", "), "format=csv"),
        (CSV.replace(",", "\t"), "format=csv"),
        (CSV.replace(",", "|"), "format=csv"),
        (SPREADSHEET, "format=csv"),
        (CSV.replace(",", "   "), "format=csv,sep=space"),
        (save("jsonl", HOUSES), "format=jsonl"),
    ],
    ids=range(7),
)
def test_a_table_in_a_text_file_needs_its_format(content, advice):
    with pytest.raises(MetaoptError, match=f"option {advice} to predict"):
        load("t.txt", content)
    assert load(f"t.txt:{advice}", content).data_digest() == load("clean.csv", CSV).data_digest()
    assert "characters" in load("t.txt:format=text", content).dataset.about


@pytest.mark.parametrize("line", ["Hello, world; and so on,", "\tLine 17 of the text.", "x = f(y)"])
def test_prose_is_no_table(line):
    assert "characters" in load("t.txt", f"{line}\n" * 200).dataset.about


def test_columns_of_a_real_table():
    days, age = RNG.integers(0, 900, 200), np.where(X[:200, 0] > 1, np.nan, X[:200, 1])
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    table = pd.DataFrame(
        {
            "HouseId": range(200),
            "note": [f"sold to no. {i}" for i in range(200)],
            "country": "DK",
            "sold": dates.strftime("%Y-%m-%d"),
            "listed": dates.strftime("%d/%m/%Y"),
            "age": age,
            "zip": RNG.choice([8000, 5000], 200, p=[0.8, 0.2]),
            "paid": X[:200, 2] > 0,
            "grade": ["rare", *RNG.choice(["a", "b"], 199)],
        }
    )
    spec = "t.csv:categorical=zip,date_format=%d/%m/%Y"
    task, rows = load(spec, pd.concat([table, table[:3].assign(grade=None)])), table.iloc[TRAIN]
    expected = [standard(days[TRAIN])] * 2 + [np.nan_to_num(standard(rows.age)), rows.age.isna()]
    expected += [rows.zip == 8000, rows.zip == 5000, standard(rows.paid)]
    np.testing.assert_allclose(task.data["train"]["x"], np.transpose(expected), atol=1e-6)
    line = tasks.describe(task)
    assert "without HouseId (identifier), note (free text), country (constant)" in line
    assert "'grade' (empty in 3 rows, which are left out): 3 classes" in line


def test_only_the_commonest_categories_get_a_feature():
    names = [f"n{i % 300}" for i in range(3000)] + ["common"] * 500
    x = load("t.csv", pd.DataFrame({"name": names, "y": np.arange(3500) / 2})).data["train"]["x"]
    assert x.shape[1] == 100 and x.sum(0).argmax() == 0 and set(x.sum(1)) == {0, 1}


LABELS = np.arange(400) % 3


@pytest.mark.parametrize("suffix", ["npz", "csv"])
@pytest.mark.parametrize(
    ("y", "option", "labels"),
    [
        (LABELS, "", LABELS),
        (LABELS.astype(float), "", LABELS),
        (np.eye(3)[LABELS], "", LABELS),
        (np.where(LABELS, 1, -1), "", LABELS > 0),
        (LABELS > 0, "", LABELS > 0),
        (np.array(["cat", "dog", "eel"])[LABELS], "", LABELS),
        (np.arange(400) % 100, "", np.arange(400) % 100),
        (LABELS / 2, "kind=classes", LABELS),
        (LABELS, "kind=numbers", None),
        (RNG.integers(10_000, 75_000, 400), "", None),
        (RNG.integers(18, 80, 400), "", None),
        (X[:, :2], "", None),
    ],
)
def test_a_target_is_classes_or_numbers(y, option, labels, suffix):
    content, options = {"x": X, "y": y}, [option, "batch_size=8"]
    if suffix == "csv":
        outputs = pd.DataFrame(y).add_prefix("y")
        content = pd.DataFrame(X).add_prefix("x").join(outputs)
        options.append(f"target=({','.join(outputs)})")
    task = load(f"a.{suffix}:{','.join(filter(None, options))}", content)
    found, train = task.data["train"]["y"], datasets.split_rows(400)["train"]
    if labels is None:
        assert np.corrcoef(found[:, 0], y.reshape(400, -1)[train, 0])[0, 1] > 0.9999
        assert found.std() == pytest.approx(1, abs=0.05) and found.dtype == np.float32
    else:
        assert (found == labels[train]).all() and task.dataset.outputs == labels.max() + 1


@pytest.mark.parametrize("unit", [1e-200, 1e-19, 1e-7, 1e19, 1e200])
def test_any_unit_gives_the_same_data(unit):
    plain, scaled = (
        load("a.npz", {"x": X * u, "y": X[:, 0] * u}).data for u in np.array([1, unit])
    )
    for key in "xy":
        np.testing.assert_allclose(scaled["test"][key], plain["test"][key], atol=1e-6)


def test_files_keep_the_digests_of_release_1():
    rng = np.random.RandomState(0)
    x = np.c_[rng.randn(400, 3) * [1, 1e3, 1e-3], np.full(400, 0.1)]
    contents = {
        "labels.npz": {"x": x, "y": rng.randint(1, 11, 400)},
        "targets.npz": {"x": x.reshape(400, 2, 2).astype("float32"), "y": rng.randn(400)},
        "a.txt": TEXT,
        "t.csv": CSV,
    }
    assert [load(*item).data_digest() for item in contents.items()] == [
        "14ff4281cabad66e",
        "bfad1b010f75af25",
        "2196c7af01f60802",
        "300a072ef65a7de2",
    ]


def test_standardising_in_blocks_changes_no_bit():
    x = np.random.default_rng(0).random((1200, 7001), "float32")
    expected = datasets.standardize(x.astype(float))
    assert (scaling.standardize(x, slice(None), padded_above=0) == expected).all()


def test_an_npz_may_bring_its_splits():
    arrays = {"X_train": X[:300], "y_train": LABELS[:300], "test_x": X[300:] + 9}
    data = load("a.npz", arrays | {"test_labels": LABELS[300:]}).data
    assert [len(part["y"]) for part in data.values()] == [270, 30, 100]
    assert (data["test"]["y"] == LABELS[300:]).all() and data["test"]["x"].min() > 4
    np.testing.assert_allclose(data["train"]["x"].mean(0), 0, atol=1e-6)
    assert load("a.npz", {"X": X, "Y": X, "x_val": X, "y_val": X}).splits == ("train", "valid")


def test_the_description_names_arrays_that_are_not_used():
    task = load("a.npz", {"x": X, "y": LABELS, "x_test": X, "y_tst": LABELS})
    assert "3 features in x, without x_test, y_tst; target y" in tasks.describe(task)


def test_a_large_npz_is_refused_from_its_headers():
    with zipfile.ZipFile("a.npz", "w") as archive:
        for name, shape in (("x", (10**6, 125)), ("y", (10**6,))):
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(MetaoptError, match="would take 1,008,000,000 bytes"):
        tasks.from_spec("a.npz")


def test_a_large_table_is_refused_from_its_first_rows(monkeypatch):
    monkeypatch.setattr(reading, "_CELLS_AT_ONCE", 1000)
    monkeypatch.setitem(reading._MOST, "cells", 100_000)
    with pytest.raises(MetaoptError, match="cells; a table has at most 100,000"):
        load("t.csv", CSV[: CSV.index("\n") + 1] + "1,a,2\n" * 20_000 + "1,2,3,4\n" * 20_000)


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_huge_file_is_not_read(name):
    with open(name, "wb") as file:
        file.truncate(2**31)
    with pytest.raises(MetaoptError, match="at most"):
        tasks.from_spec(name)


@pytest.mark.parametrize(
    ("encoding", "newline", "form"),
    [("utf-8-sig", "\n", "NFD"), ("utf-8", "\r\n", "NFC"), ("utf-16", "\r\n", "NFC")],
)
def test_text_reads_as_its_clean_form(encoding, newline, form):
    other = unicodedata.normalize(form, TEXT).replace("\n", newline).encode(encoding)
    assert load("other.txt", other).data_digest() == load("clean.txt", TEXT).data_digest()


@pytest.mark.parametrize("name", ["~tilde.csv", "run:lr=0.1/t.csv", "a:b=1.csv", "my data, é.csv"])
def test_any_path_names_a_file(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(CSV, "utf-8")
    for spec in (name, f"{name}:batch_size=8", f"~/{name}:batch_size=8"):
        (task,) = tasks.from_spec(specs.canonical(spec))
        assert task.batch_size == (8 if "batch" in spec else 64)
