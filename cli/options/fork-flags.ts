/** The flags of `fork`, and the request that they make. */
import { z } from 'zod';
import { InputError } from '../../core/errors';
import { withInherited } from '../../core/forks';
import { parseJson } from '../../core/parse';
import { parseTrialRequest } from '../../core/request-checks';
import { hasPolicy, type ForkOf, type TrialSpec } from '../../core/request';
import { amount } from './flag-values';
import { gradingFrom } from './grading';
import { runSchema, uninheritedFrom } from './run-flags';

export const forkSchema = runSchema.extend({
  turn: amount.refine(Number.isInteger, 'must be a whole number').optional(),
  trainPrefix: z.boolean().optional(),
  allowInexact: z.boolean().optional(),
});
export type ForkFlags = z.output<typeof forkSchema>;

export function forkOfFrom({ turn, trainPrefix, allowInexact }: ForkFlags, trial: string): ForkOf {
  if (turn === undefined)
    throw new InputError(`Give --turn. "trialflow show ${trial}" lists the turns that have a checkpoint.`);
  return { trial, turn, train_prefix: trainPrefix, allow_inexact: allowInexact };
}

function policyFrom(flags: ForkFlags, parent: TrialSpec): object | undefined {
  const { baseUrl, model, api, tokenizer } = flags;
  const sampling = flags.sampling === undefined ? undefined : parseJson(flags.sampling, '--sampling');
  // Naming the parent's endpoint again, for the sake of its key, keeps the rest of its policy.
  const base_url = baseUrl === parent.policy?.base_url ? undefined : baseUrl;
  const policy = { base_url, model, api, tokenizer, sampling };
  const isGiven = Object.values(policy).some((value) => value !== undefined);
  if (!hasPolicy(parent.agent.name)) {
    if (!isGiven) return undefined;
    throw new InputError(`The ${parent.agent.name} agent has no policy. Leave out the flags for one.`);
  }
  if (!parent.policy && baseUrl === undefined)
    throw new InputError(
      'That trial played a recording. Give the fork a policy: --base-url URL --model NAME.',
    );
  if (base_url !== undefined && model === undefined)
    throw new InputError("Another --base-url takes nothing from the parent's policy. Give --model too.");
  return isGiven ? policy : undefined;
}

export function forkSpecFrom(flags: ForkFlags, fork_of: ForkOf, parent: TrialSpec): TrialSpec {
  const request = {
    fork_of,
    agent: { max_turns: flags.maxTurns, command_timeout_sec: flags.commandTimeout },
    policy: policyFrom(flags, parent),
    limits: { max_seq_len: flags.maxSeqLen },
    ...gradingFrom(flags, parent),
    ...uninheritedFrom(flags),
  };
  return parseTrialRequest(withInherited(request, parent), {});
}
