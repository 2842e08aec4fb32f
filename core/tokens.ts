import { z } from 'zod';
import { SEQUENCE_KINDS } from './sequences';
import { openEnum } from './stored';
import type { TurnTokens } from './trajectory';

const span = z.tuple([z.int(), z.int()]);

const arrays = z.object({
  prompt_ids: z.array(z.int()),
  response_ids: z.array(z.int()),
  response_mask: z.array(z.int()).describe('1 for a sampled token that has a logprob.'),
  response_logprobs: z.array(z.number()).describe('0 where the mask is.'),
  turn_spans: z.array(span).describe("[start, end) of each turn's sampled tokens in the response."),
  weight_spans: z
    .array(z.object({ start: z.int(), end: z.int(), version: z.string().nullable() }))
    .describe('The sampled tokens, by the weights that sampled them.'),
});

const routing = z.object({ shape: z.tuple([z.int(), z.int(), z.int()]), dtype: z.enum(['uint8', 'int16']) });

const kind = openEnum(SEQUENCE_KINDS);

/** A trial's `tokens.json`, with its main sequence. The first release wrote none of the optional keys. */
export const storedTokensSchema = arrays.extend({
  kind: kind.optional(),
  turns: z.array(z.int()).optional(),
  other_sequences: z.int().optional(),
  version: z.literal(1),
  routed_experts: routing.nullable(),
  credit_settings: z.object({ lambda: z.number(), cap: z.number() }).nullable(),
});

/** `sequences.json`, which a trial has if it has several. */
export const storedSequencesSchema = z.object({
  version: z.literal(1),
  sequences: z.array(storedTokensSchema),
});

export const tokensSchema = arrays.extend({
  kind,
  turns: z.array(z.int()).describe("The trial's turn for each of turn_spans."),
  other_sequences: z.int().describe('How many more the trial has.'),
  routed_experts: routing
    .extend({ url: z.string() })
    .nullable()
    .describe('A .npy file with a row for each token, from the start of the prompt.'),
  credit: z
    .object({
      localized: z.array(z.number()),
      broadcast: z.array(z.number()),
      scale: z.number().describe('Below 1 when the cap binds.'),
      block_tokens: z.int(),
    })
    .nullable()
    .describe('Terms for the advantage, over the response. Null unless credit is ok.'),
});

export type TokenArrays = z.output<typeof arrays>;
export type StoredTokens = z.output<typeof storedTokensSchema>;
export type Tokens = z.output<typeof tokensSchema>;

/** One token of the response, with all that is known of it. */
interface Token {
  id: number;
  sampled?: { turn: number; logprob: number | null; version: string | null };
}

/** Maximal runs of sampled tokens for which `same` holds. */
function runs(
  tokens: Token[],
  same: (a: Token['sampled'], b: Token['sampled']) => boolean,
): { start: number; end: number; version: string | null }[] {
  const found: ReturnType<typeof runs> = [];
  tokens.forEach(({ sampled }, at) => {
    if (!sampled) return;
    const last = found.at(-1);
    if (last?.end === at && same(tokens[at - 1]?.sampled, sampled)) last.end++;
    else found.push({ start: at, end: at + 1, version: sampled.version });
  });
  return found;
}

/** One sequence. Every array is derived from the same tokens, so none can drift from the others. */
export class TokenTrajectory {
  private constructor(
    private readonly prompt: number[],
    private readonly response: Token[],
    /** Rows of routed experts, counted from the start of the prompt. Null when they are not collected. */
    readonly routingRows: number | null,
  ) {}

  /** The first `inherited` turns are not trained here. An engine routes a token when it is fed back, so the last sampled token has no row. */
  static of(turns: TurnTokens[], collectsRouting: boolean, inherited = 0): TokenTrajectory {
    const prompt = turns[0]?.given ?? [];
    const response = turns.flatMap(({ given, pieces }, turn): Token[] => [
      ...(turn === 0 ? [] : given.map((id) => ({ id }))),
      ...pieces.flatMap(({ ids, logprobs, weight_version: version }) =>
        ids.map((id, at) =>
          turn < inherited ? { id } : { id, sampled: { turn, logprob: logprobs[at] ?? null, version } },
        ),
      ),
    ]);
    const rows = turns.flatMap(({ routing }) => routing).reduce((sum, chunk) => sum + chunk.rows, 0);
    if (!collectsRouting || rows < prompt.length)
      return new TokenTrajectory(prompt, response, null).cut(Infinity);
    // A last turn can come without its routing, and then cannot be trained with the rest.
    return new TokenTrajectory(prompt, response, rows).cut(rows + 1 - prompt.length);
  }

  /** At most `responseLength` tokens of the response, ending on a sampled one. */
  cut(responseLength: number): TokenTrajectory {
    const within = this.response.slice(0, Math.max(responseLength, 0));
    const response = within.slice(0, within.findLastIndex((token) => token.sampled) + 1);
    const rows =
      this.routingRows === null ? null : Math.min(this.routingRows, this.prompt.length + response.length);
    return new TokenTrajectory(this.prompt, response, rows);
  }

  arrays(): TokenArrays {
    const { prompt, response } = this;
    return {
      prompt_ids: prompt,
      response_ids: response.map(({ id }) => id),
      response_mask: response.map(({ sampled }) => Number(typeof sampled?.logprob === 'number')),
      response_logprobs: response.map(({ sampled }) => sampled?.logprob ?? 0),
      turn_spans: runs(response, (a, b) => a?.turn === b?.turn).map(({ start, end }) => [start, end]),
      weight_spans: runs(response, (a, b) => a?.turn === b?.turn && a?.version === b?.version),
    };
  }
}
