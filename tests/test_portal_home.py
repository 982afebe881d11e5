from harness.browser import audit


def test_home(browse, client):
    audit(browse(client), "home")
    audit(browse(client, signed_in=False), "sign-in")
