"""Continuous batching: which tokens run in the next step, and on which pages. No tensors."""

import hashlib
from collections import OrderedDict
from itertools import islice

from autodeploy.config import Config
from autodeploy.custom_ops.block_table import BlockTable, most_pages
from autodeploy.custom_ops.is_long import LongAfter
from autodeploy.runtime.page_pool import PagePool
from autodeploy.runtime.sequence import Sequence, Work

MAX_SCORED_ROWS = 256  # a step's rows of logits for prompt logprobs, which bounds their memory
NOT_SCORED = range(0)


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence starts again later."""

    def __init__(
        self, config: Config, pages: int, long_after: LongAfter | None, tables: list[BlockTable]
    ) -> None:
        self._config = config
        self._threshold, self._dynamic = long_after or (0, False)
        self._short: set[Sequence] = set()  # LongRoPE changes all their keys once they grow long
        self._page_size = config.kv_cache_config.tokens_per_block
        self.pool = PagePool(pages)
        self._tables = tables
        self._has_windows = any(table.reach for table in self._tables)
        self._free_slots = list(reversed(range(config.max_batch_size)))
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.preemptions = 0
        self.reused_tokens = 0
        self._tokens_left = self._rows_left = 0  # in the step being scheduled
        self._filling: set[bytes] = set()  # the first page that each of its prefills completes

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        if sequence.length <= self._threshold and not self._dynamic:
            self._short.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """A step in flight may still write its pages and slot, but runs before any reuses them."""
        self.waiting.pop(sequence, None)
        self._short.discard(sequence)
        if sequence in self.running:
            del self.running[sequence]
            self._free_slots.append(sequence.slot)
        self.pool.release(reversed(sequence.pages))  # so that a prefix outlives its continuations
        del sequence.pages[:]
        sequence.computed = sequence.published = sequence.passed = 0

    def schedule(self) -> list[Work]:
        """The next step's work, sorted by token count, which attention backends rely on.

        Among equals the longest sequence is first, so that its attention does not end last.
        """
        self._tokens_left, self._rows_left = self._config.max_num_tokens, MAX_SCORED_ROWS
        self._filling.clear()
        for sequence in list(reversed(self.running)) if self._short else ():
            if sequence in self._short and sequence.length > self._threshold:
                self._restart(sequence)
                sequence.page_hashes.clear()
        for sequence in self.running if self._has_windows else ():
            if (block := sequence.computed // self._page_size) > sequence.passed:
                self._pass(sequence, block)
        batch, preemptions = [], self.preemptions
        for sequence in list(self.running):
            if (length := sequence.length) >= sequence.max_length or sequence not in self.running:
                continue
            start = sequence.computed
            if start == length - 1 and length % self._page_size > 1 and self._tokens_left:
                # Most work is such a token, which neither starts a page nor fills one.
                self._tokens_left, sequence.computed = self._tokens_left - 1, length
                batch.append(Work(sequence, start, length, True, NOT_SCORED))
            elif self._has_budget(sequence) and self._grow(sequence):
                batch.append(self._take(sequence))
        places = self._config.max_batch_size - len(self.running)
        for sequence in (
            list(islice(self.waiting, places)) if preemptions == self.preemptions else ()
        ):
            if sequence.in_flight or not self._has_budget(sequence):
                break
            found, next_hash = self._cached_prefix(sequence)
            if next_hash in self._filling:
                continue  # such as the others of `n`: one step later, they find the pages cached
            if not self._admit(sequence, found):
                break
            batch.append(self._take(sequence))
        batch.sort(key=lambda work: (work.end - work.start, -work.end))
        return batch

    def publish(self, batch: list[Work]) -> None:
        """Offer the pages that a launched step fills to the requests of later steps."""
        if not self._config.kv_cache_config.enable_block_reuse:
            return
        for sequence, _, end, _, _ in batch:
            while (sequence.published + 1) * self._page_size <= min(end, len(sequence.tokens)):
                keys = self._keys(sequence, sequence.published)
                for at, key in enumerate(keys, sequence.published * len(keys)):
                    self.pool.publish(sequence.pages[at], key)
                sequence.published += 1

    def _has_budget(self, sequence: Sequence) -> bool:
        return self._tokens_left > 0 and (self._rows_left > 0 or not sequence.unscored)

    def _take(self, sequence: Sequence) -> Work:
        start, length = sequence.computed, sequence.length
        end = min(length, start + self._tokens_left)
        scored = unscored = sequence.unscored
        if unscored:
            if len(unscored) > self._rows_left:
                end = min(end, unscored.start + self._rows_left)
            scored = unscored[: max(0, end - unscored.start)]
            sequence.unscored = unscored[len(scored) :]
            self._rows_left -= len(scored)
        fills_page = (sequence.published + 1) * self._page_size <= end <= len(sequence.tokens)
        if fills_page and self._config.kv_cache_config.enable_block_reuse:
            self._filling.add(self._hash(sequence, sequence.published))
        self._tokens_left -= end - start
        sequence.computed = end
        return Work(sequence, start, end, end == length, scored)

    def _pass(self, sequence: Sequence, block: int) -> None:
        """Give back the pages that no query from `block` on sees. Steps in flight end first."""
        size, count, pages = self._page_size, len(self._tables), sequence.pages
        places = sorted(
            passed * count + index
            for index, table in enumerate(self._tables)
            for passed in range(*(table.first_block(b, size) for b in (sequence.passed, block)))
        )
        self.pool.release(pages[at] for at in places)
        for at in places:
            pages[at] = self.pool.scratch
        sequence.passed = block

    def _grow(self, sequence: Sequence) -> bool:
        """Give a running sequence pages for this step's tokens, unless it is preempted itself."""
        end = min(sequence.length, sequence.computed + self._tokens_left)
        while len(sequence.pages) // len(self._tables) * self._page_size < end:
            if self.pool.free:
                sequence.pages.append(self.pool.allocate())
                continue
            youngest = next(reversed(self.running))
            self._restart(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _restart(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def _admit(self, sequence: Sequence, found: list[int]) -> bool:
        """Start a sequence if the pool has room for all of its prompt."""
        size, blocks = self._page_size, len(found) // len(self._tables)
        cached, shared = blocks * size, [page for page in found if page != self.pool.scratch]
        whole = min(sequence.length - cached, self._config.max_num_tokens)
        spans = (table.span(whole, size) for table in self._tables)
        needed = most_pages(spans, -(-sequence.length // size)) - len(shared)
        if needed + sum(map(self.pool.is_free, shared)) > self.pool.free:
            return False
        if not self._config.enable_chunked_prefill and whole > self._tokens_left:
            return False
        for page in shared:
            self.pool.share(page)
        sequence.pages.extend(found)
        sequence.computed, sequence.published, sequence.passed = cached, blocks, blocks
        if sequence.reused is None:
            sequence.reused = cached
            self.reused_tokens += cached
        sequence.slot = self._free_slots.pop()
        del self.waiting[sequence]
        self.running[sequence] = None
        return self._grow(sequence)

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], bytes | None]:
        """Cached pages before the first token that needs logits, and any missing block's hash.

        A table with a window needs only the last pages of a prefix, and takes only those.
        """
        if not self._config.kv_cache_config.enable_block_reuse:
            return [], None
        size, tables, scratch = self._page_size, self._tables, self.pool.scratch
        first_needed = sequence.unscored.start if sequence.unscored else sequence.length - 1
        found: list[int] = []
        gaps: dict[BlockTable, int] = {}  # the last block that each table lacks
        blocks = 0
        for block in range(first_needed // size):
            for table, key in zip(tables, self._keys(sequence, block), strict=True):
                if (page := self.pool.find(key)) is None:
                    gaps[table], page = block, scratch
                found.append(page)
            if not all(table.reach for table in gaps):
                break
            if all(gap < min(block, t.first_block(block + 1, size)) for t, gap in gaps.items()):
                blocks = block + 1
        del found[blocks * len(tables) :]
        for index, table in enumerate(tables):
            passed = table.first_block(blocks, size)
            found[index : passed * len(tables) : len(tables)] = [scratch] * passed
        return found, self._hash(sequence, blocks) if blocks < first_needed // size else None

    def _keys(self, sequence: Sequence, block: int) -> list[bytes]:
        """What the pool knows a block's page by, for each table."""
        prefix_hash = self._hash(sequence, block)
        return [prefix_hash + bytes([index]) for index in range(len(self._tables))]

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """Hashes are asked for in order. A collision would leak a request, hence SHA-256."""
        hashes, size = sequence.page_hashes, self._page_size
        if index == len(hashes):
            tokens = sequence.tokens[index * size : (index + 1) * size].tobytes()
            before = hashes[-1] if hashes else self._frequencies(sequence)
            hashes.append(hashlib.sha256(before + tokens).digest())
        return hashes[index]

    def _frequencies(self, sequence: Sequence) -> bytes:
        """It differs between sequences whose RoPE turns the same tokens differently."""
        if self._dynamic:
            return max(sequence.prompt_length, self._threshold).to_bytes(8)
        return b"short" * (sequence in self._short)
