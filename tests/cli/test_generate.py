from typer.testing import CliRunner

from legato.cli.main import app
from tests.models.tiny_language import make_peer, make_tokenizer, peer_tokens
from tests.support import run_python


def test_generate_uses_the_chat_template_if_there_is_one(tmp_path):
    peer, tokenizer = make_peer("llama"), make_tokenizer()
    peer.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--max-tokens", "6", "--device", "reference"]
    for prompt in ("[user]Hello<end>[assistant]", "Hello"):
        done = CliRunner().invoke(app, ["generate", "Hello", *options])
        expected = tokenizer.decode(peer_tokens(peer, tokenizer.encode(prompt), 6))
        assert (done.exit_code, done.stdout_bytes.decode()) == (0, expected + "\n")
        (tmp_path / "chat_template.jinja").unlink(missing_ok=True)


def test_an_unsupported_model_is_one_line_and_a_failing_status(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    done = run_python("-m", "legato", "generate", "Hello", "--model", tmp_path, "--device", "cpu")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert "model_type 'gpt2' is not supported" in line
