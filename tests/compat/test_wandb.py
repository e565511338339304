from framework.compat.wandb import has_stored_login


def test_a_login_is_found_for_its_own_server_alone(tmp_path, monkeypatch):
    netrc = tmp_path / "netrc"
    monkeypatch.setenv("NETRC", str(netrc))
    assert not has_stored_login("http://127.0.0.1:1")
    netrc.write_text(f"machine 127.0.0.1:1\n  login user\n  password {'a' * 40}\n")
    assert has_stored_login("http://127.0.0.1:1")
    assert not has_stored_login("http://127.0.0.1:2")
