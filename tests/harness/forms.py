"""Using the portal's forms and dialogs as a person does."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>\"'&"


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def dialog(page):
    return page.locator("dialog[open]")


def fill(form, **values):
    for name, value in values.items():
        field = form.locator(f"[name='{name}']:enabled")
        if isinstance(value, bool):
            field.set_checked(value)
        elif field.evaluate("(field) => field.matches('select')"):
            field.select_option(value)
        else:
            field.fill(value)


def answer(page, button, **values):
    """Fills in the open dialog, and presses one of its buttons."""
    fill(dialog(page), **values)
    press(dialog(page), button)


def refused(form, name, words, kept):
    """The field has the focus, what was typed, and the error beside it."""
    field = form.locator(f"[name='{name}']:enabled")
    expect(form.locator(f".field:has([name='{name}']:enabled) .field-error")).to_contain_text(words)
    expect(field).to_have_value(kept)
    expect(field).to_be_focused()


def revealed(page):
    """Reads what is shown only once, and dismisses it."""
    secret = dialog(page).locator("pre").text_content()
    answer(page, "Done")
    return secret


def says(page, words):
    expect(page.locator("#toasts")).to_contain_text(words)
