"""Two plain prompts in opposite orders, so that a liking for a place in the list cancels out."""

from dataclasses import replace

from scorer_service.judging.ordering import as_people_sort
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import Reading, State, View, label_reading
from scorer_service.judging.readouts.plain import Plain


class Balanced:
    def __init__(self, plain: Plain) -> None:
        self._plain = plain

    def arrange(self, question: Question) -> Question:
        return as_people_sort(question)

    def read(self, question: Question, state: State) -> Reading:
        places = range(len(question.options))
        views = [View(self._plain.prompt(question, state), places)]
        # Yes and No are their own labels, so no liking for a letter needs cancelling.
        if question.kind is not Kind.YES_NO and len(places) > 1:
            backwards = replace(question, options=question.options[::-1])
            views.append(View(self._plain.prompt(backwards, state), places[::-1]))
        return label_reading("balanced", views)
