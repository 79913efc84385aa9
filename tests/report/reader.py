"""What a reader does with the page and sees on it. Clicks, keys and hovers are the browser's real ones."""

from playwright.sync_api import expect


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
