import json

import pytest
from graphs import SMOKE_SETTINGS, make_dataset, make_synthetic_facts
from processes import run_command

import kgrl
from kgrl.errors import KgrlError
from kgrl.report.metric_tables import build_sections

TRAIN, TEST = make_synthetic_facts()


def test_ask_prints_answers_with_paths(run_cli, trained_model_directory):
    person, _, country = TEST[0]
    output = run_cli("ask", trained_model_directory, person, "citizen_of", "--top", 1).splitlines()
    assert output[1].startswith(f"  1. {country}  confidence")
    assert output[2].strip().startswith(f"{person} -lives_in-> city")
    assert f"{country} <-lies_in- city" in run_cli("ask", trained_model_directory, country, "citizen_of", "--heads")


def test_ask_prints_one_json_line_per_query_file_line(run_cli, trained_model_directory, tmp_path):
    (tmp_path / "q.tsv").write_text("person0\tcitizen_of\nnobody\tknows\n\nperson1 knows\nperson1\tcitizen_of\n")
    output = run_cli("ask", trained_model_directory, "--queries", tmp_path / "q.tsv", "--json", "--top", 2)
    lines = list(map(json.loads, output.splitlines()))
    assert [len(line["answers"]) for line in lines] == [2, 0, 0, 0, 2]
    assert ["error" in line for line in lines] == [False, True, True, True, False]
    assert [line["answers"][0]["entity"] for line in lines[::4]] == [TEST[0][2], TEST[1][2]]


def test_evaluate_scores_test_split_or_file(run_cli, trained_model_directory, synthetic_dataset_directory):
    scores = json.loads(run_cli("evaluate", trained_model_directory, "--json"))
    assert scores["tail"]["mrr"] > 0.95
    assert all(list(scores[side]) == ["mrr", "hits@1", "hits@3", "hits@10"] for side in ("tail", "head", "both"))
    output = run_cli("evaluate", trained_model_directory, synthetic_dataset_directory / "test.tsv", "--json")
    assert json.loads(output)["both"] == scores["both"]
    assert f"{scores['head']['mrr']:.3f}".removeprefix("0") in run_cli("evaluate", trained_model_directory)


def test_evaluate_accepts_layout_options_for_ambiguous_file(run_cli, trained_model_directory, tmp_path):
    (tmp_path / "facts.csv").write_text("".join(f"0.9,{tail},{head},{relation}\n" for head, relation, tail in TEST))
    with pytest.raises(KgrlError, match="--columns"):
        kgrl.load(trained_model_directory).evaluate(tmp_path / "facts.csv")
    scores = json.loads(
        run_cli("evaluate", trained_model_directory, tmp_path / "facts.csv", "--columns", "3,4,2", "--json")
    )
    assert scores["both"] == kgrl.load(trained_model_directory).evaluate()["both"]
    with pytest.raises(KgrlError, match="--by relation"):
        kgrl.load(trained_model_directory).evaluate(layout=kgrl.Layout(relation="knows"))


def test_ask_escapes_markup_and_control_characters(run_cli, ray_runtime, tmp_path):
    rule_example = [("x", "r", "y"), ("y", "s", "z"), ("x", "s", "z")]  # A path is shown only if its rule has support.
    kgrl.train(
        make_dataset([("a", "r", "[red]b[/red]"), ("[red]b[/red]", "s", "\x1b[2J:smile:"), *rule_example]),
        tmp_path / "m",
        settings=SMOKE_SETTINGS,
    )
    output = run_cli("ask", tmp_path / "m", "a", "s")
    assert r"a -r-> [red]b[/red] -s-> \x1b[2J:smile:" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "width"], "KEY=VALUE"),
        (["--recipe", "papre"], 'Did you mean "paper"'),
        (["--minutes", "0"], "positive"),
        (["--minutes", "1", "--set", "epoch_updates=3"], "fixes epoch_updates"),
        (["--address", "ray://127.0.0.1:10001"], "auto or HOST:PORT"),
        (["--device", "gpu"], "auto, cpu, cuda"),
        (["--device", "cuda:99"], "needs a GPU that is not here"),
        (["--runners", "50"], "needs 50 CPU and 0 GPU, and this machine has 2 CPU"),
        (["--set", "text_model=/no/such/directory"], 'Cannot load text_model "/no/such/directory"'),
    ],
)
def test_train_rejects_invalid_option_and_writes_nothing(
    run_cli, ray_runtime, synthetic_dataset_directory, tmp_path, arguments, message
):
    with pytest.raises(KgrlError, match=message):
        run_cli("train", synthetic_dataset_directory, "-o", tmp_path / "m", *arguments)
    assert not list(tmp_path.iterdir())


def test_main_prints_user_error_without_traceback(tmp_path):
    process = run_command("train", "nothing.tsv", "-o", "m", cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr) == (1, "", 'No file or directory "nothing.tsv".\n')


def test_ask_hints_at_heads_flag_for_reversed_query(run_cli, trained_model_directory):
    assert "Add --heads?" in run_cli("ask", trained_model_directory, "country0", "citizen_of")
    assert "--heads?" not in run_cli("ask", trained_model_directory, "country0", "citizen_of", "--heads")
    assert "--heads?" not in run_cli("ask", trained_model_directory, "person0", "knows")


def test_ask_rejects_query_file_without_valid_query(run_cli, trained_model_directory, synthetic_dataset_directory):
    with pytest.raises(KgrlError, match="a query is an entity, a tab and a relation"):
        run_cli("ask", trained_model_directory, "--queries", synthetic_dataset_directory / "test.tsv")


def test_build_sections_omits_zero_width_intervals_and_notes_base_model_tied_with_reranker(trained_model_directory):
    model = kgrl.load(trained_model_directory)
    scores = model.evaluate(TEST[:1])
    scores["alone"] = {"walker": {side: {"mrr": 0.1} for side in ("tail", "head", "both")}, "embedding": scores}
    ranks, evidence, relations = build_sections(scores, ["relation"], model.dataset.relations)
    assert ranks.rows[0] == ["tail", *["1.000"] * 4]
    assert relations.rows[0][:4] == ["citizen_of", "1", "1.000", "1.000"]
    assert "On these facts the reranker adds nothing to the KGE model alone." in evidence.notes
    scores["alone"]["embedding"] = scores["alone"]["walker"]
    assert not any("adds nothing" in note for note in build_sections(scores, [], model.dataset.relations)[1].notes)


def test_evaluate_prints_breakdowns_as_table_or_markdown(run_cli, trained_model_directory):
    flags = [token for name in ("relation", "distance", "cluster", "confidence") for token in ("--by", name)]
    lines = run_cli("evaluate", trained_model_directory, *flags).splitlines()
    assert {"By relation", "By distance", "By cluster", "By confidence"} <= set(lines)
    output = run_cli("evaluate", trained_model_directory, "--by", "relation", "--markdown")
    assert "| citizen\\_of | 50 | " in output
    assert "By distance" not in output
    assert ": mostly citizen_of" in run_cli("evaluate", trained_model_directory, "--by", "cluster")
