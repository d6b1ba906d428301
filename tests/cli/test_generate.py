import pytest
from typer.testing import CliRunner

from legato.cli.main import app
from legato.models import LanguageModel
from tests.models.tiny_language import edit, make_peer, make_tokenizer, peer_tokens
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


def test_generate_goes_on_to_the_end_and_says_nothing_more(tmp_path, command, capsys):
    peer, tokenizer = make_peer("llama"), make_tokenizer()
    prompt = tokenizer.encode("Hello")
    end = peer_tokens(peer, prompt, 140)[-1]
    peer.generation_config.update(eos_token_id=end, min_new_tokens=135)
    peer.save_pretrained(tmp_path)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    tokens = peer_tokens(peer, prompt, 240)
    assert 135 < len(tokens) < 240
    capsys.readouterr()
    done = command("generate", "Hello", "--model", str(tmp_path), "--device", "reference")
    assert done == (0, tokenizer.decode(tokens[:-1], skip_special_tokens=True) + "\n", "")


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        (["--max-tokens", "3"], {"max_new_tokens": 2}, "3 tokens by --max-tokens"),
        ([], {"max_new_tokens": 2}, "2 tokens by the model's max_new_tokens"),
        ([], {}, "6 tokens by the end of the model's context"),
    ],
)
def test_generate_says_which_limit_cut_the_text(tmp_path, command, options, settings, cause):
    make_peer("llama", max_position_embeddings=28).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    edit(tmp_path / "generation_config.json", **settings)
    status, _, errors = command(
        "generate", "Hello", "--model", ".", "--device", "reference", *options
    )
    assert status == 0 and f"legato: the text was cut after {cause}" in errors


def test_an_unsupported_model_is_one_line_and_a_failing_status(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    done = run_python("-m", "legato", "generate", "Hello", "--model", tmp_path, "--device", "cpu")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert "model_type 'gpt2' is not supported" in line


def test_generate_prints_any_character_whatever_the_locale(tmp_path):
    peer, tokenizer = make_peer("llama"), make_tokenizer()
    tokenizer.chat_template = None
    peer.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = tokenizer.decode(peer_tokens(peer, tokenizer.encode("Hello"), 6))
    options = ["--model", tmp_path, "--max-tokens", 6, "--device", "reference"]
    done = run_python("-m", "legato", "generate", "Hello", *options, PYTHONIOENCODING="ascii")
    assert not expected.isascii()
    assert (done.returncode, done.stdout) == (0, expected + "\n")


def test_generate_has_flags_for_sampling_a_system_prompt_and_quantising(tmp_path, command):
    make_peer("llama").save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    options = {"max_tokens": 9, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.05}
    options |= {"repetition_penalty": 1.3, "seed": 4, "stop": "zz"}
    options |= {"json_schema": '{"type": "string", "pattern": "^[a-z]{20}$"}'}
    wanted = LanguageModel.load(tmp_path, device="reference", quantize="int4").generate(
        chat, **options
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--model=.", "--device=reference", "--system=Be brief.", "--quantize=int4"]
    assert command("generate", "Hello", *flags)[1] == wanted.text + "\n"
    (tmp_path / "chat_template.jinja").unlink()
    assert "--system needs a model with a chat template" in command("generate", "Hello", *flags)[2]
