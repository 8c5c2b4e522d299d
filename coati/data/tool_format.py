"""The common `<tool_call>` JSON form, for chat templates that have no form of their own."""

# It rewrites the messages for the template that follows it, so the export needs nothing but `transformers`.
_PREAMBLE = r"""
{%- set common = namespace(messages=[], text='', results='') %}
{%- for message in messages %}
    {%- set said = message.content or '' %}
    {%- set said = said if said is string else said | map(attribute='text', default='') | join %}
    {%- set is_result = common_calls and message.role == 'tool' %}
    {%- set common.text = said %}
    {%- for call in (message.tool_calls or []) if common_calls %}
        {%- set call = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
        {%- set common.text = common.text + ('\n' if common.text else '') + '<tool_call>\n' + call + '\n</tool_call>' %}
    {%- endfor %}
    {%- if is_result %}
        {%- set common.text = common.results + '<tool_response>\n' + said + '\n</tool_response>' %}
    {%- endif %}
    {%- if common_tools and tools and loop.first %}
        {%- set offer = 'You can call these tools:\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>\n' %}
        {%- set form = 'To call one, write:\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>\n' %}
        {%- set common.text = offer + (form if common_calls else '') + '\n' + common.text %}
    {%- endif %}
    {%- set goes_on = is_result and not loop.last and loop.nextitem.role == 'tool' %}
    {%- set common.results = common.text + '\n' if goes_on else '' %}
    {%- if common.text == said %}
        {%- set common.messages = common.messages + [message] %}
    {%- elif not goes_on %}
        {%- set content = [{'type': 'text', 'text': common.text}] if common_parts else common.text %}
        {%- set others = message | items | rejectattr(0, 'eq', 'tool_calls') %}
        {%- set role = 'user' if is_result else message.role %}
        {%- set common.messages = common.messages + [dict(others, role=role, content=content)] %}
    {%- endif %}
{%- endfor %}
{%- set messages = common.messages %}
"""


def preamble(tools: bool, calls: bool, parts: bool) -> str:
    """Jinja that writes the tools' schemas, or the calls and results, into the messages. `parts`: content is a list."""
    return f"{{%- set common_tools, common_calls, common_parts = {tools}, {calls}, {parts} %}}{_PREAMBLE}"
