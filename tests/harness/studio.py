"""A project's holdings, as the tests of the portal's models and clusters need them."""

from harness import people
from harness.client import Client
from harness.holdings import Holdings
from harness.lessons import TINY


class Studio(Holdings):
    def __init__(self, world):
        super().__init__(world)
        self.url = world.service.client.url
        self.owner, self.viewer = (Client(self.url, self.keys[role].token) for role in ("owner", "viewer"))

    def person(self, role="member"):
        """Signed in, as in a browser."""
        link = self._admin.post(f"/v1/users/{self._new_user(role)['id']}/sign_in_link")["link"]
        return people.use_link(self.url, link)

    def tune(self, base=TINY, **fields):
        return self._tune(base, **{"training_file": self.file} | fields)

    def tune_on(self, method, name, content, base=TINY):
        return self.tune(
            base, training_file=self._upload(name, content, "fine-tune"), method={"type": method}
        )

    def serve(self, model, replica, **fields):
        replica.take_over(self.worker, self._make("/v1/deployments", model=model, min_replicas=1, **fields))
        return model
