/** Compares a trial's tokens with the engine's log. */
import { isDeepStrictEqual } from 'node:util';
import type { Tokens } from '../../../core/tokens';
import { logprobAt } from '../../../test/activities/policy/mocks/engine';
import type { Draw } from './engine';

/** The draws whose prompt and reply are a start of the sequence, id for id. */
export function keptDraws({ prompt_ids, response_ids }: Tokens, draws: Draw[]): Draw[] {
  const sequence = [...prompt_ids, ...response_ids];
  return draws.filter(
    ({ prompt, sampled }) =>
      sampled.length > 0 && [...prompt, ...sampled].every((id, at) => id === sequence[at]),
  );
}

/** The fields of `tokens` that are not what these draws, one for each turn, come to. */
export function wrongFields(tokens: Tokens, kept: Draw[]): string[] {
  const [first, last] = [kept[0], kept.at(-1)];
  if (!first || !last) return ['prompt_ids'];
  const offset = first.prompt.length;
  const response = [...last.prompt, ...last.sampled].slice(offset);
  const spans = kept.map(({ prompt, sampled, sample }) => ({
    start: prompt.length - offset,
    end: prompt.length - offset + sampled.length,
    version: String(sample),
  }));
  const mask = response.map((_, at) => Number(spans.some(({ start, end }) => start <= at && at < end)));
  const expected: Partial<Tokens> = {
    prompt_ids: first.prompt,
    response_ids: response,
    response_mask: mask,
    response_logprobs: mask.map((isSampled, at) => (isSampled ? logprobAt(offset + at) : 0)),
    turn_spans: spans.map(({ start, end }) => [start, end]),
    weight_spans: spans,
  };
  return (Object.keys(expected) as (keyof Tokens)[]).filter(
    (field) => !isDeepStrictEqual(tokens[field], expected[field]),
  );
}
