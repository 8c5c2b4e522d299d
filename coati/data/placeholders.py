"""Between a template's text, which has one marker for each image, and tokens, which have each image's placeholders."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from coati.data.control_tokens import Quoting
from coati.data.conversation import IMAGE, Conversation, Turn
from coati.errors import UserError, brief
from coati.images import Image, ImageToken
from coati.images.processor import Processor


class Placeholders:
    """A model's tokens for images. Only an image can bring them into a row."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, tokens: Iterable[int], processor: Callable[[], Processor] | None
    ) -> None:
        """`processor` is called when the first image is met. A model that reads only text has none."""
        self._load = processor
        added = tokenizer.added_tokens_decoder
        self.spellings = sorted(added[token].content for token in tokens if token in added)
        self._quote = Quoting(self.spellings)

    @property
    def reads_images(self) -> bool:
        return self._load is not None

    @cached_property
    def processor(self) -> Processor:
        if self._load is None:
            raise UserError("The model reads only text. Take a multimodal model, or leave the images out.")
        return self._load()

    def require(self, images: Iterable[Image]) -> None:
        """Refuse images that the model cannot read."""
        for image in images:
            self._text(image)

    def quoted(self, turn: Turn) -> Turn:
        """The turn with every placeholder that it spells kept as text."""
        return self._quote.of_turn(turn)

    def at_markers(self, conversation: Conversation) -> Conversation:
        """A raw text that has the model's own marker for each of its images, with the images moved there."""
        first, *others = conversation.turns
        self.require(first.images)
        if not first.images or first.content.count(marker := self.processor.marker) != len(first.images):
            return conversation
        return conversation.with_turns(first._replace(content=first.text.replace(marker, IMAGE)), *others)

    def tokens(self, text: str, images: Sequence[Image], tokenize: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a text that has a marker for each of `images`. `tokenize` may stop before the text's end."""
        if not images:
            return tokenize(text)
        texts = list(map(self._text, images))
        marker, placeholder = self.processor.marker, self.processor.token
        first, *others = text.replace(IMAGE, marker).split(marker)
        if len(others) != len(images):
            raise TemplateError(f"it has a place for {len(others)} of {len(images)} images")
        # An image's text is tokenized with its neighbours, because Gemma's begins and ends with new lines.
        tokens = tokenize(first + "".join(map(str.__add__, texts, others)))
        counts = list(map(self.processor.count, images))
        if tokens.count(placeholder) > sum(counts):
            raise TemplateError(f"it writes {self.processor.spelling} where there is no image")
        pairs = zip(images, counts, strict=True)
        features = (ImageToken(placeholder, image, index) for image, count in pairs for index in range(count))
        return [next(features) if token == placeholder else token for token in tokens]

    def _text(self, image: Image) -> str:
        if not self.reads_images:
            cure = "Take a multimodal model, or leave the images out"
            raise UserError(f"{image.origin}: there is an image, but the model reads only text. {cure}.")
        processor = self.processor
        try:
            return processor.text(image)
        except ValueError as error:  # as for a picture that is too narrow
            problem = f"the model's processor refuses the image ({brief(error):.200})"
            raise UserError(f"{image.origin}: {problem}. Replace it.") from None
