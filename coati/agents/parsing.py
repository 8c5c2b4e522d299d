"""A reply's reading -> the turn that joins the conversation; the results of its calls -> the turns that answer it."""

from collections.abc import Sequence

from coati.agents.context import Context, ContextBuilder
from coati.data import Turn
from coati.data.replies import Reading
from coati.trajectory import ToolCall


def reply_turn(builder: ContextBuilder, context: Context, reading: Reading, has_tools: bool) -> Turn:
    """The turn that the chat template writes most like the reply."""
    conversation = context.conversation
    continues_content = conversation.is_prefilled and bool(conversation.turns[-1].content)
    is_split = builder.codec.reader.writes_reasoning and not continues_content
    turn = Turn.of(reading.message if is_split else reading.unsplit_message)
    if not has_tools:  # nothing could answer a call
        return turn._replace(extra={})
    if turn.tool_calls and builder.template.reads("tool_call_id"):
        first = 100 * len(conversation.turns)  # Mistral's templates ask for nine letters or digits
        calls = [{"id": f"call{first + number:05}", **call} for number, call in enumerate(turn.tool_calls)]
        return turn._replace(extra={"tool_calls": calls})
    return turn


def result_turns(builder: ContextBuilder, turn: Turn, results: Sequence[ToolCall]) -> list[Turn]:
    """`results` has one for each of the turn's calls, and then maybe the error for a malformed one."""
    ids = [{"tool_call_id": call["id"]} if "id" in call else {} for call in turn.tool_calls]
    pairs = zip(results, [*ids, {}], strict=False)
    turns = [Turn("tool", result.text, extra={"name": result.name, **own}) for result, own in pairs]
    if len(turns) == len(ids) or builder.shows_result_without_call:
        return turns
    *answers, error = turns
    if not answers:
        return [Turn("user", error.content)]
    return [*answers[:-1], answers[-1]._replace(content=f"{answers[-1].content}\n{error.content}")]
