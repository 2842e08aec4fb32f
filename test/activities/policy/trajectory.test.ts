import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { TokenTrajectory } from '../../../core/tokens';
import type { TurnTokens } from '../../../core/trajectory';

const id = fc.nat(200_000);
const piece = fc.record({
  sampled: fc.array(fc.tuple(id, fc.option(fc.integer({ min: -999, max: -1 }))), {
    minLength: 1,
    maxLength: 4,
  }),
  version: fc.constantFrom('1', '2', null),
});
const anyTurns = fc.array(
  fc.record({
    given: fc.array(id, { minLength: 1, maxLength: 4 }),
    pieces: fc.array(piece, { minLength: 1, maxLength: 3 }),
  }),
  { minLength: 1, maxLength: 4 },
);

/** The turns as the journal holds them, and the response as one record for each token. */
function build(generated) {
  const response = [];
  const turns = generated.map(({ given, pieces }, turn): TurnTokens => {
    const before = response.length;
    if (turn > 0) response.push(...given.map((id) => ({ id })));
    for (const { sampled, version } of pieces)
      response.push(...sampled.map(([id, logprob]) => ({ id, logprob, version, turn })));
    return {
      given,
      pieces: pieces.map(({ sampled, version }) => ({
        ids: sampled.map(([id]) => id),
        logprobs: sampled.map(([, logprob]) => logprob),
        weight_version: version,
      })),
      routing: [{ file: '', rows: response.length - before + (turn === 0 ? given.length - 1 : 0) }],
    };
  });
  return { turns, response, prompt: generated[0].given };
}

/** For each of `length` tokens, the values of the spans that hold it. */
const covering = (length: number, spans: [number, number, unknown][]) =>
  Array.from({ length }, (_, at) =>
    spans.filter(([start, end]) => start <= at && at < end).map((span) => span[2]),
  );

test('a cut at any position keeps every array in step, and ends on a sampled token', () => {
  fc.assert(
    fc.property(anyTurns, fc.boolean(), (generated, collects) => {
      const { turns, response, prompt } = build(generated);
      const whole = TokenTrajectory.of(turns, collects);
      for (let length = 0; length <= response.length + 1; length++) {
        const kept = response.slice(0, length);
        while (kept.length > 0 && !('turn' in kept.at(-1))) kept.pop();
        const cut = whole.cut(length);
        const { turn_spans, weight_spans, ...arrays } = cut.arrays();
        const ends = [...turn_spans.map(([, end]) => end), ...weight_spans.map(({ end }) => end)];

        expect({
          ...arrays,
          turns: covering(
            kept.length,
            turn_spans.map(([start, end], turn) => [start, end, turn]),
          ),
          versions: covering(
            kept.length,
            weight_spans.map(({ start, end, version }) => [start, end, version]),
          ),
          end: Math.max(0, ...ends),
          rows: cut.routingRows,
        }).toEqual({
          prompt_ids: prompt,
          response_ids: kept.map((token) => token.id),
          response_mask: kept.map((token) => (token.logprob ? 1 : 0)),
          response_logprobs: kept.map((token) => token.logprob ?? 0),
          turns: kept.map((token) => ('turn' in token ? [token.turn] : [])),
          versions: kept.map((token) => ('turn' in token ? [token.version] : [])),
          end: kept.length,
          // Only the last token of the whole sequence was never fed back.
          rows: collects ? prompt.length + Math.min(kept.length, response.length - 1) : null,
        });
      }
    }),
  );
});

test('a last turn that came without its routing is left out', () => {
  fc.assert(
    fc.property(anyTurns, (generated) => {
      fc.pre(generated.length > 1);
      const { turns } = build(generated);
      const earlier = turns.slice(0, -1);
      const unrouted = TokenTrajectory.of([...earlier, { ...turns.at(-1), routing: [] }], true);

      expect(unrouted).toEqual(TokenTrajectory.of(earlier, true));
    }),
  );
});
