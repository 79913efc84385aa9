"""What a reader does with the page and sees on it. Clicks, keys and hovers are the browser's real ones."""

import pytest
from playwright.sync_api import expect

# For tests of what browsers do in ways of their own: layout, the pointer, the focus and the clipboard.
in_both_browsers = pytest.mark.parametrize("browser_name", ["chromium", "firefox-esr"])
DOUBLE_CLICK_MS = 300  # plotly's default


class Reader:
    def __init__(self, page):
        self.page = page

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def column(self, name):
        return self.texts(f"#rows td:nth-child({self.texts('#rows th').index(name) + 1})")

    def jobs(self):
        return [int(text) for text in self.column("job")]

    def row(self, label):
        return self.page.locator("#rows tbody tr").filter(has=self.page.locator(f"td:first-child:text-is('{label}')"))

    def choose(self, *labels):
        for label in labels:
            self.row(label).locator("td").last.click()

    def sort(self, name):
        self.page.locator("#rows th").get_by_role("button").nth(self.texts("#rows th").index(name)).click()

    def filter(self, text):
        self.page.fill("#filter", text)

    def copy(self, button):
        """Clicks the button, and returns what pasting then gives. It pastes into the filter, and leaves that set."""
        button.click()
        self.filter("")
        self.page.press("#filter", "Control+V")
        return self.page.input_value("#filter")

    def comparison(self):
        lines = self.page.locator("#comparison tbody tr").all()
        return {line.locator("th").text_content(): line.locator("td").all_text_contents() for line in lines}

    def judge_by(self, result=None, direction=None, within="#answer"):
        if result:
            self.page.locator(within).get_by_label("Result", exact=True).select_option(label=result)
        if direction:
            self.page.locator(within).get_by_label("Direction").select_option(label=f"{direction} is better")

    def focus(self):
        """The label of what has the focus, which must be on the screen and under nothing else."""
        expect(focused := self.page.locator(":focus")).to_be_in_viewport()
        assert focused.evaluate("""(it) => {
            const { left, right, top, bottom } = it.getBoundingClientRect();
            return [left + 2, right - 2].every((x) => it.contains(document.elementFromPoint(x, (top + bottom) / 2)));
        }""")
        return focused.get_attribute("aria-label") or focused.text_content()

    def key(self, section):
        self.charts(section)
        return self.texts(f"{section} .key span")

    def lanes(self):
        return self.charts("#timeline").locator(".ytick").all_text_contents()

    def position(self, section, x, y):
        """Where in the window these values are, in the section's first chart."""
        chart = self.charts(section).first
        box = chart.locator(".nsewdrag").bounding_box()
        (left, right), (low, high) = self.ranges(section)
        across, down = (x - left) / (right - left), (high - y) / (high - low)
        return round(box["x"] + across * box["width"]), round(box["y"] + down * box["height"])

    def ranges(self, section):
        return self.charts(section).first.evaluate("({ layout }) => [layout.xaxis.range, layout.yaxis.range]")

    def zoom(self, section, corner, other_corner):
        start, end = self.position(section, *corner), self.position(section, *other_corner)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=3)
        self.page.mouse.up()
        self.page.wait_for_timeout(DOUBLE_CLICK_MS)  # or a click after the drag would count as its second one

    def charts(self, section):
        expect(self.page.locator(f"{section} .chart[aria-busy=true]")).to_have_count(0)
        return self.page.locator(f"{section} .chart")

    def traces(self, section):
        """For each chart."""
        return self.charts(section).evaluate_all("(charts) => charts.map((chart) => chart.data)")

    def points(self, section):
        return [
            {(x, y) for trace in traces for x, y in zip(trace["x"], trace["y"], strict=True) if y is not None}
            for traces in self.traces(section)
        ]

    def legend(self):
        return self.charts("#curves").first.locator(".legendtext").all_text_contents()

    def axes(self):
        """The scale of each parameter's chart, by the names on its two axes."""
        return {
            (*chart.locator(".xtitle, .ytitle").all_text_contents(),): chart.evaluate("(it) => it.layout.xaxis.type")
            for chart in self.charts("#parameters").all()
        }

    def hover(self, shape):
        """The lines of the label that appears, which must lie wholly within the window."""
        self.page.mouse.move(0, 0)
        expect(tip := self.page.locator("#tip")).to_be_hidden()
        shape.hover(force=True)  # plotly's own layer lies above the shape
        expect(tip).to_be_in_viewport(ratio=1)
        return self.texts("#tip div")
