import { expect } from '@jest/globals';
import { digestOf } from '../../../core/digest';
import { logprobAt, type EngineCall } from './mocks/engine';
import { sequenceOf } from './rig';

/** The trial's tokens are what the engine saw and sampled, each prompt extends the last, and only samples are trained. */
export function expectExact({ tokens, calls }: { tokens; calls: EngineCall[] }) {
  const answered = calls.filter((call) => call.sampled?.length > 0);
  const sequence = sequenceOf(tokens);
  const mask = sequence.map(() => 0);
  for (const { prompt, sampled } of answered) {
    // As text, because a failed comparison of long arrays takes minutes to print.
    expect(String(sequence.slice(0, prompt.length + sampled.length))).toBe(String([...prompt, ...sampled]));
    mask.fill(1, prompt.length, prompt.length + sampled.length);
  }
  const start = tokens.prompt_ids.length;
  expect(start).toBe(answered[0].prompt.length);
  expect(mask.at(-1)).toBe(1);
  expect(tokens.response_mask).toEqual(mask.slice(start));
  expect(tokens.response_logprobs).toEqual(mask.map((bit, at) => (bit ? logprobAt(at) : 0)).slice(start));
}

/** Each sampled token is trained in exactly one sequence, after just what the engine saw, and nothing else is trained. */
export function expectExactSequences({ sequences, calls }: { sequences; calls: EngineCall[] }) {
  const trained = sequences.flatMap((tokens) => {
    const [ids, start] = [sequenceOf(tokens), tokens.prompt_ids.length];
    const mask = tokens.response_ids.map(() => 0);
    for (const [from, to] of tokens.turn_spans) mask.fill(1, from, to);
    expect(String(tokens.response_mask)).toBe(String(mask));
    expect(String(tokens.response_logprobs)).toBe(
      String(mask.map((bit, at) => (bit ? logprobAt(start + at) : 0))),
    );
    return tokens.turn_spans.map(([from, to]) => digestOf([start + from, ids.slice(0, start + to)]));
  });
  const sampled = calls
    .filter((call) => call.sampled?.length > 0)
    .map(({ prompt, sampled: ids }) => digestOf([prompt.length, [...prompt, ...ids]]));
  expect(trained.sort()).toEqual(sampled.sort());
}
