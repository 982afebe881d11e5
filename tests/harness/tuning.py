"""The form for a new fine-tune, and a cluster with two kinds of GPU that runs nothing."""

from playwright.sync_api import expect

from harness.pretend_worker import PretendWorker, ending

SHAPES = [
    {"partition": "small", "gpu_type": "l4", "gpus_per_node": 2, "max_nodes": 1, "priorities": []},
    {"partition": "big", "gpu_type": "a100", "gpus_per_node": 8, "max_nodes": 4, "priorities": []},
]


class Preparer(PretendWorker):
    def _desired(self):
        capabilities = {"default_gpus_per_node": 1, "shapes": SHAPES}
        return self.caller.post("/worker/v1/sync", json={"capabilities": capabilities})["desired"]

    def prepare(self, job, preflight):
        self._report(self.assigned(job), "ending", ending(preflight=preflight))

    def train(self, job):
        self.finish(self.prepare_and_start(job), {"model/adapter_model.safetensors": job.encode()})


class Form:
    def __init__(self, page):
        self.page, self.panel = page, page.locator("#preflight")

    def __getitem__(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def unfold(self, opened=True):
        self.page.locator("details").evaluate_all(
            "(all, open) => all.forEach((one) => (one.open = open))", opened
        )

    def fill(self, values):
        for label, value in values.items():
            if value is True or value is False:
                self[label].set_checked(value)
            elif self[label].evaluate("(field) => field.matches('select')"):
                self[label].select_option(value)
            else:
                self[label].fill(value)

    def expect_refusal(self, label, text):
        expect(self[label].locator("..").get_by_role("alert")).to_contain_text(text)
        expect(self[label]).to_be_focused()
        expect(self[label]).to_have_attribute("aria-invalid", "true")

    def _press_for_job(self, name):
        with self.page.expect_response("**/v1/fine_tuning/jobs") as answer:
            self.button(name).click()
        return answer.value

    def run_preflight(self):
        job = self._press_for_job("Run preflight").json()["id"]
        expect(self.panel).to_have_attribute("data-job", job)
        return job

    def start(self):
        self.button("Start fine-tune").click()
        return self.started()

    def started(self):
        self.page.wait_for_url("**/jobs/ftjob-*", wait_until="commit")
        return self.page.url.rsplit("/", 1)[1]

    def snippets(self):
        self.button("View as code").click()
        found = {}
        for language in "curl", "Python", "CLI":
            self.button(language).click()
            expect(self.button(language)).to_have_attribute("aria-pressed", "true")
            found[language] = self.page.locator("#code pre").text_content()
        return found
