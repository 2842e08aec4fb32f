/** Turns a `/run` body into a trial request. */
import { z } from 'zod';
import { sha256 } from '../../../core/digest';
import { parseInput } from '../../../core/parse';
import type { Origin } from '../../../core/origin';
import {
  endpointSchema,
  fromHarborName,
  RESERVED_SAMPLING_KEYS,
  type CreditSpec,
  type Grading,
  type TrialRequest,
} from '../../../core/request';
import { rowInputs, type RowKey } from '../../../core/row-inputs';

export const MILES_LABEL = { route: 'miles.route', instance: 'miles.instance', server: 'miles.server' };

/** What the launch line sets for every `/run` trial. */
export interface MilesDefaults {
  maxTurns: number;
  commandTimeoutSec?: number;
  loginShell: boolean;
  policyRetrySec: number;
  maxInputTokens?: number;
  maxOutputTokens?: number;
  credit?: CreditSpec;
  fromRow: RowKey[];
  grading: Grading;
  taskTimeouts: NonNullable<Origin['task_timeouts']>;
}

/** Harbor's server answers these with HTTP 200 and an exit status, and miles expects that. */
export class Rejection extends Error {
  constructor(
    readonly exitStatus: string,
    message: string,
  ) {
    super(message);
  }
}

// The rest of the body is a dataset row. It may hold the gold patch, so only what --from-row names is kept.
const runSchema = z.looseObject({
  base_url: endpointSchema,
  model: z.string().min(1),
  instance_id: z.string().nullish(),
  agent_name: z.string().nullish(),
  sampling_params: z.record(z.string(), z.unknown()).nullish(),
  max_seq_len: z.int().positive().nullish(),
  session_server_id: z.string().nullish(),
  session_server_instance_id: z.string().nullish(),
});

/** Any text as a label's value. */
export const labelValue = (text: string): string => (text.length <= 180 ? text : sha256(text));

function sameServer(baseUrl: string, serverId: string): boolean {
  const { host, protocol } = new URL(baseUrl);
  return URL.canParse(`${protocol}//${serverId}`) && new URL(`${protocol}//${serverId}`).host === host;
}

export function trialRequestFor(body: unknown, defaults: MilesDefaults, agents: string[]): TrialRequest {
  const run = parseInput(runSchema, body, 'Invalid request');
  const task = run.instance_id ?? '';
  if (!/^(?!\.\.?$)[^/\\\p{Cc}]{1,255}$/u.test(task))
    throw new Rejection(
      'InvalidInstanceId',
      'instance_id must be the name of a folder in the tasks directory.',
    );
  if (run.session_server_id && !sameServer(run.base_url, run.session_server_id))
    throw new Rejection('InvalidSessionServerId', 'session_server_id must be the host and port of base_url.');
  const name = fromHarborName(run.agent_name ?? 'mini-swe-agent');
  // These need settings that the protocol cannot carry.
  const offered = [
    'mini-swe-agent',
    ...agents.filter((agent) => !['tool', 'program', 'external'].includes(agent)),
  ];
  if (!offered.includes(name))
    throw new Rejection(
      'Error: UnsupportedAgent',
      `There is no agent ${JSON.stringify(run.agent_name)}. The agents are: ${offered.join(', ')}.`,
    );

  const sampling = Object.fromEntries(
    Object.entries(run.sampling_params ?? {}).filter(
      ([key, value]) => value !== null && !RESERVED_SAMPLING_KEYS.includes(key),
    ),
  );
  const { maxInputTokens, maxOutputTokens } = defaults;
  if (maxOutputTokens !== undefined && !('max_completion_tokens' in sampling))
    sampling.max_tokens ??= maxOutputTokens;
  return {
    task,
    ...rowInputs(run, defaults.fromRow, 'Invalid request'),
    agent: {
      name,
      max_turns: defaults.maxTurns,
      command_timeout_sec: defaults.commandTimeoutSec,
      ...(!defaults.loginShell && { login_shell: false }),
    },
    policy: {
      base_url: run.base_url,
      model: run.model.replace(/^openai\/(?=.)/, ''),
      sampling,
      retry_sec: defaults.policyRetrySec,
    },
    limits: { max_seq_len: run.max_seq_len ?? (maxInputTokens && maxInputTokens + (maxOutputTokens ?? 0)) },
    ...defaults.grading,
    credit: defaults.credit,
    labels: {
      [MILES_LABEL.route]: 'run',
      [MILES_LABEL.server]: labelValue(new URL(run.base_url).host),
      ...(run.session_server_instance_id && {
        [MILES_LABEL.instance]: labelValue(run.session_server_instance_id),
      }),
    },
  };
}
