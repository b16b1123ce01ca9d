import shlex

import pytest

from wholebatch.redact import last_part, redact, redact_command


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("HF_TOKEN=abc python train.py", "HF_TOKEN=*** python train.py"),
        ("--hub-token abc --lr 1", "--hub-token *** --lr 1"),
        ("--wandb.apiKey=abc", "--wandb.apiKey=***"),
        ("--flag --password 'a b' x", "--flag --password *** x"),
        ("--env=AWS_SECRET_ACCESS_KEY=a/b+c", "--env=AWS_SECRET_ACCESS_KEY=***"),
        ('{"api_key": "a b", "lr": 1}', '{"api_key": ***, "lr": 1}'),
        ("Authorization: Basic YTpi", "Authorization: ***"),
        ("https://me:p@ss@example.org/a/b", "https://***@example.org/a/b"),
        ("s3://id:a/b@bucket/c", "s3://***@bucket/c"),
        ("https://example.org/a.csv?se=1&sig=abc x", "https://example.org/a.csv?*** x"),
        ("https://example.org/a?X-Amz-Signature=abc", "https://example.org/a?***"),
        (f"bad token hf_{'a' * 34}.", "bad token ***."),
        ("Cannot read /home/me/data/a.jsonl: gone", "Cannot read a.jsonl: gone"),
        ("--out=~/runs/a/ ../b/c ./d/e", "--out=a c e"),
        ("PYTHONPATH=/a/b:/c/d", "PYTHONPATH=b:d"),
        ("['/a/b c/d.txt', '/e/f']", "['d.txt', 'f']"),
        (r"C:\Users\Jo Doe\a.csv and \\host\share\b", "a.csv and b"),
        ("cc -I/home/me/inc -L../a/lib", "cc -Iinc -Llib"),
        ("--token-value abc --wandbkey abc", "--token-value *** --wandbkey ***"),
        ("file:///home/me/a.csv", "a.csv"),
        ("sqlite:////home/me/a.db", "sqlite://a.db"),
    ],
)
def test_secrets_and_folders_go(text, safe):
    assert redact(text) == safe
    assert redact(safe) == safe


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens 512 --tokenizer x --keep-checkpoints 2 --eos-token </s> --text-key body --rows-per-pass 4",
        "org/model at 5 tokens/s, 1/2 and B / A, (a + b)/c, 100 Mbit/s",
        "https://example.org/a/b?page=2 hf://datasets/org/name http://example.org:80/a@b",
        "M0.5,1e-3 L2,3",
        "Time per token: 3 ms. TOKENIZERS_PARALLELISM=false",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


def test_the_value_of_a_secret_variable_goes_wherever_it_occurs(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123abcd")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert redact("1 refusal of x0123abcd") == "1 refusal of x***"


def test_the_disk_tells_where_a_path_ends_and_whether_it_is_one(tmp_path, monkeypatch):
    (tmp_path / "Jo Doe").mkdir()
    (tmp_path / "runs" / "a").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert redact(f"{tmp_path}/Jo Doe/a.csv for org/model in runs/a/b") == "a.csv for org/model in b"


@pytest.mark.parametrize(
    ("words", "safe"),
    [
        (["X=abc", "RANK=1", "NCCL_DEBUG=INFO", "python", "lr=a"], "X=*** RANK=1 NCCL_DEBUG=INFO python lr=a"),
        (["python", "/a b/c d.py", "--token", "it's a", "--out=/e f/g"], "python 'c d.py' --token *** --out=g"),
        (["sh", "-c", "cd '/a b/c' && X='d e' python f.py > /g/h"], "sh -c 'cd c && X=*** python f.py > h'"),
        (
            ["run", "--opts", "HF_TOKEN", "a", "--api-keys", "b", "c", "-v", "d"],
            "run --opts HF_TOKEN *** --api-keys *** *** -v d",
        ),
        (["run", "--api-keys=a", "b", "f.py", "c"], "run --api-keys=*** *** f.py c"),
        (["sh", "-c", "get --token a && python f"], "sh -c 'get --token *** && python f'"),
        (["sh", "-c", "wandb login abc; true"], "sh -c 'wandb login ***; true'"),
    ],
)
def test_a_command_is_masked_word_by_word(words, safe):
    assert redact_command(shlex.join(words)) == safe


@pytest.mark.parametrize("path", ["a b/c", "/a/c/", r"C:\a\c", "c"])
def test_last_part(path):
    assert last_part(path) == "c"
