/** The flags of `run`, and the request that they make. */
import { z } from 'zod';
import type { Recording } from '../../activities/policy/replay';
import { InputError } from '../../core/errors';
import type { Inputs } from '../../core/inputs';
import { parseInput, parseJson } from '../../core/parse';
import { endpointSchema, hasPolicy, idSchema, isProgram, type TrialRequest } from '../../core/request';
import { rowKeysSchema } from '../../core/row-inputs';
import { count, pairs, seconds } from './flag-values';
import { gradingFrom, gradingSchema } from './grading';
import type { Settings } from './settings';

const oneOf = <const T extends [string, ...string[]]>(...names: T): z.ZodOptional<z.ZodType<T[number]>> =>
  z.enum(names, `must be one of ${names.join(', ')}`).optional();

export const runSchema = gradingSchema.extend({
  agent: z.string().optional(),
  agentCommand: z.string().optional(),
  tool: z.array(z.string()).optional(),
  api: oneOf('chat', 'sglang', 'vllm', 'llamacpp'),
  tokenizer: z.string().optional(),
  baseUrl: endpointSchema.optional(),
  model: z.string().optional(),
  replay: z.string().optional(),
  samples: count,
  actions: oneOf('tool', 'text'),
  sampling: z.string().optional(),
  maxTurns: count.optional(),
  maxSeqLen: count.optional(),
  limit: count.optional(),
  fromRow: rowKeysSchema.optional(),
  url: endpointSchema.optional(),
  commandTimeout: seconds.optional(),
  loginShell: z.boolean().default(true),
  credit: z.boolean().optional(),
  creditRule: oneOf('strict', 'net'),
  creditBlocks: oneOf('one', 'all'),
  creditUtility: oneOf('report', 'reward'),
  creditKey: z.string().optional(),
  checkpointEvery: count.optional(),
  label: pairs,
  name: idSchema.optional(),
  json: z.boolean().default(false),
});
export type RunFlags = z.output<typeof runSchema>;

export function checkPolicyFlags(flags: RunFlags): void {
  const { agent = 'bash', baseUrl, model, replay, api = 'chat' } = flags;
  const hasEndpoint = baseUrl !== undefined || model !== undefined;
  if (agent === 'external')
    throw new InputError('The external agent takes its commands from your own code. See docs/own-loop.md.');
  if (!hasPolicy(agent) && (hasEndpoint || replay !== undefined))
    throw new InputError(`The ${agent} agent has no policy. Leave out --base-url, --model and --replay.`);
  if (!hasPolicy(agent) && flags.tool)
    throw new InputError(`The ${agent} agent has no tools. Leave out --tool.`);
  if (isProgram(agent) && flags.tool)
    throw new InputError(`The ${agent} agent brings its own tools. Leave out --tool.`);
  if ((agent === 'program') !== (flags.agentCommand !== undefined))
    throw new InputError('--agent program and --agent-command go together.');
  if ((agent === 'tool' || isProgram(agent)) && (replay !== undefined || flags.actions === 'text'))
    throw new InputError(`${replay === undefined ? '--actions text' : '--replay'} is for the bash agent.`);
  if (hasEndpoint && replay !== undefined)
    throw new InputError('Give either --replay, or --base-url and --model.');
  if (hasPolicy(agent) && replay === undefined && (baseUrl === undefined || model === undefined))
    throw new InputError(
      `The ${agent} agent needs a policy: --base-url URL --model NAME${agent === 'bash' ? ', or --replay FILE' : ''}. To try a task without one, use --agent oracle.`,
    );
  const stray = (['sampling', 'api', 'tokenizer'] as const).find((name) => flags[name] !== undefined);
  if (stray && !hasEndpoint)
    throw new InputError(`--${stray} is for an endpoint. Give --base-url and --model, or leave it out.`);
  if (flags.tokenizer !== undefined && api === 'chat')
    throw new InputError(
      'A chat endpoint needs no --tokenizer. Give --api sglang, vllm or llamacpp, or leave it out.',
    );
}

const HOST_FLAGS = {
  replay: '--replay',
  agentConfig: '--agent-config',
  agentTimeout: '--agent-timeout',
  tools: '--tools',
  allowEnv: '--allow-env',
  policyKey: '--policy-key',
};

/** With --url these would do nothing, and the run would not be what was asked for. */
export function refuseHostFlags(given: unknown): void {
  const flags = objectSchema.parse(given);
  const [, flag] = Object.entries(HOST_FLAGS).find(([key]) => flags[key] !== undefined) ?? [];
  if (flag !== undefined)
    throw new InputError(`${flag} is for this host's own worker. Leave it out, or leave out --url.`);
}

/** The fields that a fork does not take from its parent. */
export function uninheritedFrom(flags: RunFlags): Record<'credit' | 'checkpoints' | 'labels', unknown> {
  const credit = {
    rule: flags.creditRule,
    blocks: flags.creditBlocks,
    utility: flags.creditUtility,
    key: flags.creditKey,
  };
  return {
    credit: flags.credit || Object.values(credit).some(Boolean) ? credit : undefined,
    checkpoints: flags.checkpointEvery && { every_turns: flags.checkpointEvery },
    labels: flags.label,
  };
}

/** The schema checks what the flags have not. */
export function requestFrom(
  flags: RunFlags,
  task: string,
  recording: Recording | undefined,
): Record<
  keyof Omit<TrialRequest, keyof Inputs | 'limits' | 'extra_info' | 'priority' | 'regrade_of' | 'fork_of'>,
  unknown
> & {
  limits?: object;
} {
  return {
    task,
    agent: {
      name: flags.agent,
      ...(flags.agentCommand !== undefined && { command: flags.agentCommand }),
      actions: recording ? 'tool' : flags.actions,
      max_turns: flags.maxTurns ?? (recording && recording.turns.length + 1),
      command_timeout_sec: flags.commandTimeout,
      ...(!flags.loginShell && { login_shell: false }),
    },
    policy: flags.baseUrl && {
      api: flags.api,
      tokenizer: flags.tokenizer,
      base_url: flags.baseUrl,
      model: flags.model,
      sampling: parseJson(flags.sampling ?? '{}', '--sampling'),
    },
    ...(flags.maxSeqLen !== undefined && { limits: { max_seq_len: flags.maxSeqLen } }),
    tool_selection: flags.tool,
    ...gradingFrom(flags),
    ...uninheritedFrom(flags),
  };
}

/** LiteLLM's names for an OpenAI-compatible endpoint. */
const COMPATIBLE_MODEL = /^(?:openai|hosted_vllm)\/(.+)/;
const SAMPLING_KEY =
  /^(temperature|top_[pk]|min_p|max_(completion_)?tokens|seed|stop|\w+_penalty|reasoning_effort)$/;
const objectSchema = z.record(z.string(), z.unknown(), 'must be an object');

/** Fills in what the flags leave out from the `model` section of an agent config. */
export function withConfigModel(flags: RunFlags, { model }: Settings): RunFlags {
  if (!model || flags.replay !== undefined || (flags.agent ?? 'bash') !== 'bash') return flags;
  const { api_base, extra_body, ...kwargs } = model.model_kwargs ?? {};
  const baseUrl =
    flags.baseUrl ??
    parseInput(endpointSchema.optional(), api_base, "The agent config's model_kwargs.api_base");
  if (baseUrl === undefined) return flags;
  const sampling = {
    ...Object.fromEntries(Object.entries(kwargs).filter(([key]) => SAMPLING_KEY.test(key))),
    ...parseInput(objectSchema, extra_body ?? {}, "The agent config's model_kwargs.extra_body"),
    ...parseInput(objectSchema, parseJson(flags.sampling ?? '{}', '--sampling'), '--sampling'),
  };
  const name = flags.model ?? COMPATIBLE_MODEL.exec(model.model_name ?? '')?.[1];
  return { ...flags, baseUrl, model: name, sampling: JSON.stringify(sampling) };
}
