import { statSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { z } from 'zod';
import { loadAgentConfig, type LoadedConfig } from '../../activities/agent/mini/load';
import { canonicalSandbox } from '../../activities/sandbox/names';
import {
  checkTimeouts,
  DEFAULT_BACKSTOP_SEC,
  DEFAULT_HOST_GRACE_SEC,
  type ServerTimeouts,
} from '../../core/deadlines';
import { InputError } from '../../core/errors';
import { variableName } from '../../core/inputs';
import { DEFAULT_TASK_QUEUE } from '../../core/names';
import type { KubernetesSettings, Pool } from '../../core/pool';
import { endpointSchema } from '../../core/request';
import { plain } from '../../reports/text';
import { defaultDataDir, openDataDir } from '../../system/data-dir';
import { variable } from '../../system/variable';
import { accessFor } from '../../workers/access';
import type { HostSettings } from '../../workers/host/settings';
import { amount, count, pairs, parseFlags, parseVariable, port, seconds } from './flag-values';

const text = z
  .string()
  .optional()
  .transform((value) => (value === '' ? undefined : value));

const flagsSchema = z.object({
  dataDir: text,
  trialsDir: text,
  tasksDir: text,
  tokenizersDir: text,
  imagesDir: text,
  sandbox: z.string().optional(),
  kubeNamespace: text.pipe(
    z
      .string()
      .regex(/^[a-z\d-]{1,63}$/, 'must be lower-case letters, digits or "-"')
      .optional(),
  ),
  kubePodTemplate: text,
  kubeVerifierPriority: text,
  imageRegistry: text.pipe(
    z
      .string()
      .transform((prefix) => prefix.replace(/\/+$/, ''))
      .refine(
        (prefix) => /^[\w.-]+(:\d+)?(\/[a-z\d][a-z\d._-]*)*$/.test(prefix),
        'must be a host and perhaps a path in lower case, with no scheme or tag, such as registry.example.com/team',
      )
      .optional(),
  ),
  buildkit: text,
  maxConcurrent: count,
  taskQueue: text.pipe(
    z
      .string()
      .regex(/^[\w.-]{1,100}$/, 'must be letters, digits, ".", "_" or "-"')
      .default(DEFAULT_TASK_QUEUE),
  ),
  logLevel: z.enum(['debug', 'info', 'warn', 'error'], 'must be debug, info, warn or error'),
  agentTimeout: seconds.optional(),
  hostGrace: seconds.default(DEFAULT_HOST_GRACE_SEC),
  allowEnv: z.array(variableName).default([]),
  allowCompose: z
    .array(z.string().regex(/^[a-z_]+$/, 'must be a key of a Compose file, such as privileged'))
    .default([]),
  policyKey: pairs,
  tools: text,
  agentConfig: z.array(z.string()).default([]),
  loopHost: z.string().min(1, 'must be an address').default('127.0.0.1'),
  loopPort: port.default(0),
  loopUrl: endpointSchema.transform((url) => url.replace(/\/+$/, '')).optional(),
  allowUnauthenticated: z.boolean().default(false),
  pidsLimit: count.default(2048),
  prefetch: amount.pipe(z.int('must be a whole number')).default(0),
  minFreeDiskMb: amount.default(0),
  keepImagesDays: amount.default(0),
  keepTrialsDays: amount.default(0),
});

function existingDir(given: string | undefined, what: string, source: string): string | undefined {
  const dir = given === undefined ? undefined : resolve(given);
  if (dir !== undefined && !statSync(dir, { throwIfNoEntry: false })?.isDirectory())
    throw new InputError(`The ${what} directory ${dir} does not exist. Correct ${source}.`);
  return dir;
}

export interface Settings extends HostSettings {
  trialsDir: string;
  logLevel: string;
  pool: Pool;
  /** As the flags have them. `checkHost` settles the pool's. */
  kubernetes: KubernetesSettings;
  /** The `model` section of --agent-config. */
  model?: LoadedConfig['model'];
}

/** The flag names the sandbox, else the agent config does, else Harbor's variable. */
function readAgentConfig(
  files: string[],
  flag: string | undefined,
): Partial<LoadedConfig> & { sandbox: string } {
  const config = files.length > 0 ? loadAgentConfig(files, flag) : undefined;
  const sandbox = flag ?? config?.sandbox ?? variable('HARBOR_ENV_TYPE') ?? 'docker';
  // Trials would share that folder of the host, and their verifiers would look elsewhere.
  if (sandbox === 'local' && config?.agent.cwd?.startsWith('/')) {
    config.agent.cwd = undefined;
    config.ignored.push('environment.cwd (each local sandbox has a folder of its own)');
  }
  if (config?.ignored.length)
    console.error(plain(`Ignored in the agent config: ${config.ignored.join(', ')}.`));
  return { ...config, sandbox };
}

/** `waiting` says whether clients wait on this process's trials with a backstop, as they do for a server and not for a batch. */
export function readSettings(commandFlags: unknown, { waiting }: { waiting: boolean }): Settings {
  const flags = parseFlags(flagsSchema, commandFlags);
  const timeouts: ServerTimeouts = {
    agent_timeout_sec: flags.agentTimeout,
    backstop_sec: waiting ? (parseVariable('AGENT_TRIAL_TIMEOUT', seconds) ?? DEFAULT_BACKSTOP_SEC) : null,
    host_grace_sec: flags.hostGrace,
  };
  checkTimeouts({}, timeouts);
  for (const [url, name] of Object.entries(flags.policyKey)) {
    // The value is not echoed: it may be the key itself.
    if (!endpointSchema.safeParse(url).success || variable(name) === undefined)
      throw new InputError(
        '--policy-key takes URL=NAME, where NAME is an environment variable that is set and holds the key.',
      );
  }
  const tasksDir = existingDir(flags.tasksDir, 'tasks', '--tasks-dir or HARBOR_TASKS_DIR');
  const tokenizersDir = existingDir(flags.tokenizersDir, 'tokenizers', '--tokenizers-dir');
  const imagesDir = existingDir(flags.imagesDir, 'images', '--images-dir or TRIALFLOW_IMAGES_DIR');
  const { sandbox, agent, model } = readAgentConfig(flags.agentConfig, flags.sandbox);

  const { path: dataDir, hostId } = openDataDir(flags.dataDir ?? defaultDataDir());
  const { maxConcurrent, pidsLimit, prefetch, minFreeDiskMb, keepImagesDays, keepTrialsDays, logLevel } =
    flags;
  return {
    dataDir,
    hostId,
    tasksDir,
    tokenizersDir,
    timeouts,
    maxConcurrent,
    pidsLimit,
    prefetch,
    minFreeDiskMb,
    keepImagesDays,
    keepTrialsDays,
    logLevel,
    model,
    imagesDir,
    kubernetes: {
      namespace: flags.kubeNamespace,
      template_file: flags.kubePodTemplate && resolve(flags.kubePodTemplate),
      verifier_priority: flags.kubeVerifierPriority,
      registry: flags.imageRegistry,
      buildkit: flags.buildkit,
    },
    doorway: {
      ...{ host: flags.loopHost, port: flags.loopPort, url: flags.loopUrl },
      access: accessFor(flags.loopHost, {
        token: variable('TRIALFLOW_TOKEN'),
        allowUnauthenticated: flags.allowUnauthenticated,
      }),
    },
    trialsDir: flags.trialsDir ?? join(dataDir, 'trials'),
    pool: {
      task_queue: flags.taskQueue,
      sandbox: canonicalSandbox(sandbox),
      allow_env: flags.allowEnv,
      allow_compose: flags.allowCompose,
      policy_keys: flags.policyKey,
      tools_file: flags.tools === undefined ? undefined : resolve(flags.tools),
      agent_config: agent,
      batch: false,
    },
  };
}
