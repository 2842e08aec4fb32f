import { arraysFor, creditedBlock } from '../core/credit/arrays';
import { isFinal } from '../core/result';
import type { Tokens } from '../core/tokens';
import { FILE, readSequences } from '../store/store';
import { NotFoundError } from './errors';
import type { Trials } from './trials';

const noTokens = (id: string): NotFoundError =>
  new NotFoundError(
    `The trial "${id}" has no tokens. They come from a reply of policy.api "sglang", "vllm" or "llamacpp".`,
  );

/** A finished trial's sequences, in the order they began. Credit is worked out here, on the arrays as they were cut. */
export async function sequencesOf(trials: Trials, id: string): Promise<Tokens[]> {
  const trial = await trials.get(id);
  if (!isFinal(trial))
    throw new NotFoundError(`The trial "${id}" is ${trial.status}, and has no tokens until it ends.`);
  const sequences = await readSequences(trials.store, id);
  if (sequences.length === 0) throw noTokens(id);

  const credit = arraysFor(sequences, creditedBlock(trial.credit));
  return sequences.map(({ version, credit_settings, routed_experts, kind = 'main', ...arrays }, index) => {
    const owner = kind === 'main' ? id : `${id}/sequences/${index}`;
    return {
      ...arrays,
      kind,
      turns: arrays.turns ?? arrays.turn_spans.map((_, turn) => turn),
      other_sequences: sequences.length - 1,
      routed_experts: routed_experts && {
        ...routed_experts,
        url: `/v1/trials/${owner}/${FILE.routedExperts}`,
      },
      credit: credit?.[index] ?? null,
    };
  });
}

/** Its main sequence. */
export async function tokensOf(trials: Trials, id: string): Promise<Tokens> {
  const main = (await sequencesOf(trials, id)).find(({ kind }) => kind === 'main');
  if (!main) throw noTokens(id);
  return main;
}
