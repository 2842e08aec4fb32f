import { InputError } from '../errors';
import type { Credit, CreditBlock } from '../result';
import type { StoredTokens } from '../tokens';

export interface CreditArraysInput {
  /** 1 for each response token that is trained on. */
  mask: number[];
  /** `[start, end)` of the block's turns in the response. */
  spans: [number, number][];
  delta: number;
  lambda: number;
  cap: number;
}

export interface CreditArrays {
  /** The credit on the block's own tokens. */
  localized: number[];
  /** The same mass spread over every trained token: the control arm. */
  broadcast: number[];
  /** Below 1 when `cap` limits the per-token value. */
  scale: number;
  /** The block's trained tokens. */
  block_tokens: number;
}

/** Turns a block's `delta` into per-token terms for the advantage. */
export function creditArrays({ mask, spans, delta, lambda, cap }: CreditArraysInput): CreditArrays {
  if (![delta, lambda, cap].every(Number.isFinite) || cap <= 0)
    throw new InputError(
      `Credit needs finite values and a positive cap; got delta ${delta}, lambda ${lambda}, cap ${cap}`,
    );
  const inBlock = mask.map(
    (trained, at) => trained !== 0 && spans.some(([start, end]) => start <= at && at < end),
  );
  const trainedCount = mask.filter((trained) => trained !== 0).length;
  const blockCount = inBlock.filter(Boolean).length;
  const mass = lambda * Math.abs(delta) * trainedCount;
  if (blockCount === 0 || mass <= 0)
    return { localized: mask.map(() => 0), broadcast: mask.map(() => 0), scale: 1, block_tokens: blockCount };

  const scale = Math.min(1, (cap * blockCount) / mass);
  const perToken = lambda * delta * scale;
  return {
    localized: inBlock.map((inside) => (inside ? (perToken * trainedCount) / blockCount : 0)),
    broadcast: mask.map((trained) => (trained !== 0 ? perToken : 0)),
    scale,
    block_tokens: blockCount,
  };
}

/** The selected block's turns, and what they were worth. */
export interface Credited {
  start_step: number;
  end_step: number;
  delta: number;
}

export const selectedBlock = (credit: Credit | null | undefined): CreditBlock | undefined =>
  credit?.blocks.find(({ idx }) => idx === credit.selected);

export function creditedBlock(credit: Credit | null | undefined): Credited | undefined {
  const block = selectedBlock(credit);
  if (credit?.status !== 'ok' || typeof block?.delta !== 'number') return undefined;
  return { start_step: block.start_step, end_step: block.end_step, delta: block.delta };
}

/** The arrays of each of a trial's sequences, as they were cut. They share one trial's credit, however many there are. */
export function arraysFor(sequences: StoredTokens[], block: Credited | undefined): CreditArrays[] | null {
  const settings = sequences[0]?.credit_settings;
  if (!block || !settings) return null;
  let length = 0;
  const placed = sequences.map(({ response_mask, turn_spans, turns, kind }) => {
    const [start, end] = [length, (length += response_mask.length)];
    // These run no tools, and only happen to fall between turns that did.
    const edits = !['summary', 'title', 'other'].includes(kind ?? '');
    const spans = turn_spans.filter((_, index) => {
      const turn = turns?.[index] ?? index;
      return edits && block.start_step <= turn && turn <= block.end_step;
    });
    return { start, end, spans: spans.map(([from, to]): [number, number] => [start + from, start + to]) };
  });
  const whole = creditArrays({
    mask: sequences.flatMap(({ response_mask }) => response_mask),
    spans: placed.flatMap(({ spans }) => spans),
    delta: block.delta,
    ...settings,
  });
  return placed.map(({ start, end }) => ({
    ...whole,
    localized: whole.localized.slice(start, end),
    broadcast: whole.broadcast.slice(start, end),
  }));
}
