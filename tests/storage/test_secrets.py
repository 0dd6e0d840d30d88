from argparse import Namespace

import pytest

from fulmen.storage.secrets import MASK, mask_settings, mask_text, mask_tokens_in, mask_words

TOKEN = "hf_" + "madeup" * 6


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (f"401 for {TOKEN}.", f"401 for {MASK}."),
        ("postgres://ann:p@ss@db/x", f"postgres://ann:{MASK}@db/x"),
        ("https://host/a?sig=abc&b=1", f"https://host/a?sig={MASK}&b=1"),
        ("https://host/a?api_key=abc&b=1", f"https://host/a?api_key={MASK}&b=1"),
        ("Config(lr=1, password='two words')", f"Config(lr=1, password='{MASK}')"),
        ('{"accessToken": "abc"}', f'{{"accessToken": "{MASK}"}}'),
        ("Authorization: Bearer abcdefgh1", f"Authorization: {MASK} {MASK}"),
        ("pad_token=<pad> image_key: jpg at http://host:80/a@b", None),
    ],
)
def test_text(text, masked):
    assert mask_text(text) == (masked or text)


def test_a_commands_words():
    words = ["train.py", "--api-key", "abc", "db.password=a b", "--use-auth-token", "--lr", "1", TOKEN]
    assert mask_words(words) == ["train.py", "--api-key", MASK, f"db.password={MASK}", *words[4:7], MASK]


def test_settings_are_masked_in_a_copy():
    harmless = {"pad_token": "<pad>", "max_tokens": 9, "image_key": "jpg", "secret_bits": 32, "use_auth_token": True}
    settings = {"text": harmless, "hub": Namespace(api_key="abc", mirrors=(TOKEN,))}
    assert mask_settings(settings) == {"text": harmless, "hub": Namespace(api_key=MASK, mirrors=(MASK,))}
    assert mask_tokens_in(settings)["hub"] == Namespace(api_key="abc", mirrors=(MASK,))
    assert settings["hub"] == Namespace(api_key="abc", mirrors=(TOKEN,))
    assert mask_settings(harmless) is harmless


def test_a_config_is_masked_without_calling_its_resolvers():
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    config = omegaconf.create({"hub": {"login": [TOKEN], "api_key": "${oc.env:NOT_SET}"}})
    omegaconf.set_readonly(config, True)
    assert omegaconf.to_container(mask_settings(config)) == {"hub": {"login": [MASK], "api_key": "${oc.env:NOT_SET}"}}
    assert config.hub.login == [TOKEN]
