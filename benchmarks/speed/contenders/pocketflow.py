"""PocketFlow, which traces nothing: a node for each step, passing the text in its shared dict."""

import itertools

from pocketflow import Flow, Node


class Step(Node):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def prep(self, shared):
        return shared["text"]

    def exec(self, text):
        return self.function(text)

    def post(self, shared, _, text):
        shared["text"] = text


def chain(steps):
    nodes = list(map(Step, steps))
    for first, second in itertools.pairwise(nodes):
        first.next(second)
    flow = Flow(nodes[0])

    def run(task):
        flow.run(shared := {"text": task})
        return shared["text"]

    return run
