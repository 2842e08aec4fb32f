/** What a request's fields must satisfy together. */
import { checkTimeouts } from './deadlines';
import { InputError } from './errors';
import type { Origin } from './origin';
import { parseInput } from './parse';
import {
  hasPolicy,
  isMilesSession,
  isProgram,
  isTokenizerName,
  trialRequestSchema,
  type PolicySpec,
  type TrialSpec,
} from './request';

function checkPolicy(spec: PolicySpec): void {
  const refuse = (why: string): never => {
    throw new InputError(`Invalid request: ${why}`);
  };
  if (spec.api === 'chat') {
    const field = (
      ['tokenizer', 'template_options', 'tool_format', 'context_length', 'routed_experts'] as const
    ).find((name) => spec[name] !== undefined);
    if (field) refuse(`policy.${field} needs policy.api "sglang", "vllm" or "llamacpp"`);
    return;
  }
  if (spec.api === 'llamacpp' && spec.routed_experts)
    refuse('llama.cpp does not report routed experts. Leave out policy.routed_experts');
  if (spec.tokenizer === undefined && !isTokenizerName(spec.model))
    refuse('policy.model names no tokenizer. Set policy.tokenizer');
}

/** A checkpoint holds files and the journal, so all else that a trial knows must be in those. */
function checkRestorable({ checkpoints, fork_of, agent, policy, regrade_of }: TrialSpec): void {
  const refuse = (what: string): never => {
    throw new InputError(
      `Invalid request: "${checkpoints ? 'checkpoints' : 'fork_of'}" does not go with ${what}`,
    );
  };
  if (!checkpoints && !fork_of) return;
  if (isProgram(agent.name)) refuse(`the ${agent.name} agent: it is a program, and processes are not kept`);
  if (agent.name === 'external') refuse('the external agent: its loop is yours, and cannot be put back');
  if (policy && isMilesSession(policy.base_url))
    refuse('a miles session: its record of the turns cannot be put back');
  if (regrade_of !== undefined) refuse('"regrade_of"');
}

export function parseTrialRequest(request: unknown, origin: Origin): TrialSpec {
  const spec = parseInput(trialRequestSchema, request, 'Invalid request');
  const { name, idle_timeout_sec } = spec.agent;
  if (hasPolicy(name) && name !== 'external' && !spec.policy && !origin.replay)
    throw new InputError(`Invalid request: the ${name} agent needs a "policy" with "base_url" and "model"`);
  if (spec.policy) checkPolicy(spec.policy);
  if (idle_timeout_sec !== undefined && name !== 'external')
    throw new InputError('Invalid request: agent.idle_timeout_sec needs agent.name "external"');
  if (spec.system_prompt !== undefined && isProgram(name) && name !== 'program')
    throw new InputError(
      `Invalid request: the ${name} agent brings its own system prompt. Put the text in "instruction"`,
    );
  if ((name === 'program') !== (spec.agent.command !== undefined))
    throw new InputError('Invalid request: agent.name "program" and agent.command go together');
  if (spec.guards.drop_test_changes && spec.verify !== 'fresh')
    throw new InputError('Invalid request: guards.drop_test_changes needs verify "fresh"');
  if (spec.regrade_of !== undefined && (name !== 'nop' || spec.credit))
    throw new InputError('Invalid request: regrade_of needs agent.name "nop", and no credit');
  checkRestorable(spec);
  checkTimeouts(spec.limits, origin.timeouts);
  return spec;
}
