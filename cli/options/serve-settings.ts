/** The gateway's own settings, those of Harbor's launch line included. */
import { z } from 'zod';
import type { AgentConfig } from '../../core/agent-config';
import { parseInput, parseJson } from '../../core/parse';
import { MAX_TURNS, trialRequestSchema } from '../../core/request';
import { rowKeysSchema } from '../../core/row-inputs';
import { variable } from '../../system/variable';
import { accessFor } from '../../workers/access';
import type { Gateway } from '../../workers/gateway/gateway';
import { amount, count, parseFlags, parseVariable, port, seconds } from './flag-values';
import { gradingFrom, gradingSchema } from './grading';

const serveSchema = gradingSchema.extend({
  host: z.string().min(1, 'must be an address'),
  port,
  worker: z.boolean(),
  allowUnauthenticated: z.boolean().default(false),
  allowTaskUpload: z.boolean().default(false),
  fromRow: rowKeysSchema.default([]),
  maxQueued: count,
  callerGrace: seconds,
  commandTimeout: seconds.optional(),
  loginShell: z.boolean().default(true),
  policyRetry: seconds,
  credit: z.string().optional(),
});

const factor = amount.refine((value) => value > 0, 'must be above 0');

export type ServeSettings = Pick<
  z.output<typeof serveSchema>,
  'host' | 'port' | 'worker' | 'allowTaskUpload'
> &
  Pick<Gateway, 'maxQueued' | 'callerGraceSec' | 'access' | 'miles'>;

export function readServeSettings(commandFlags: unknown, config?: AgentConfig): ServeSettings {
  const flags = parseFlags(serveSchema, commandFlags);
  const { host, worker, maxQueued, allowUnauthenticated } = flags;
  return {
    host,
    port: flags.port,
    worker,
    allowTaskUpload: flags.allowTaskUpload,
    maxQueued,
    callerGraceSec: flags.callerGrace,
    access: accessFor(host, {
      token: variable('TRIALFLOW_TOKEN'),
      adminSecret: variable('HARBOR_ADMIN_SECRET'),
      allowUnauthenticated,
    }),
    miles: {
      // Harbor sets no limit on turns: time and tokens end the episode.
      maxTurns: Math.min(
        parseVariable('HARBOR_AGENT_MAX_ITERATIONS', count) ?? config?.max_turns ?? MAX_TURNS,
        MAX_TURNS,
      ),
      commandTimeoutSec: flags.commandTimeout,
      loginShell: flags.loginShell,
      policyRetrySec: flags.policyRetry,
      maxInputTokens: parseVariable('AGENT_MAX_INPUT_TOKENS', count),
      maxOutputTokens: parseVariable('AGENT_MAX_OUTPUT_TOKENS', count),
      credit:
        flags.credit === undefined
          ? undefined
          : parseInput(trialRequestSchema.shape.credit, parseJson(flags.credit, '--credit'), '--credit'),
      fromRow: flags.fromRow,
      grading: gradingFrom(flags),
      taskTimeouts: {
        multiplier: parseVariable('HARBOR_TIMEOUT_MULTIPLIER', factor),
        build_multiplier: parseVariable('HARBOR_ENV_BUILD_TIMEOUT_MULTIPLIER', factor),
        verifier_sec: parseVariable('HARBOR_VERIFIER_TIMEOUT_SEC', seconds),
      },
    },
  };
}
