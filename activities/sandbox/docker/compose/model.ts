/** A task's Compose file, as Compose itself reads it over Harbor's base. */
import { existsSync } from 'node:fs';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { z } from 'zod';
import { InputError } from '../../../../core/errors';
import { parseInput, parseJson } from '../../../../core/parse';
import { MAIN_SERVICE } from '../../../task/config';
import type { Environment } from '../../../task/environment';
import { clientEnv } from '../client';
import { compose, ComposeError } from './cli';

const table = z.record(z.string(), z.unknown());
const words = z.record(z.string(), z.string().nullable());
const size = z.union([z.string(), z.number()]).optional();

const serviceSchema = z.looseObject({
  image: z.string().optional(),
  build: z
    .looseObject({
      context: z.string(),
      dockerfile: z.string().default('Dockerfile'),
      args: words.default({}),
      target: z.string().optional(),
    })
    .optional(),
  platform: z.string().optional(),
  container_name: z.string().optional(),
  environment: words.default({}),
  labels: z.record(z.string(), z.string()).default({}),
  network_mode: z.string().optional(),
  networks: z
    .record(z.string(), z.looseObject({ aliases: z.array(z.string()).optional() }).nullable())
    .optional(),
  volumes: z
    .array(z.looseObject({ type: z.string(), source: z.string().optional(), target: z.string() }))
    .default([]),
  volumes_from: z.array(z.string()).default([]),
  security_opt: z.array(z.string()).default([]),
  cap_add: z.array(z.string()).default([]),
  cap_drop: z.array(z.string()).default([]),
  links: z.array(z.string()).default([]),
  dns: z.array(z.string()).optional(),
  restart: z.string().optional(),
  scale: z.int().optional(),
  cpus: size,
  mem_limit: size,
  deploy: z
    .looseObject({
      replicas: z.int().optional(),
      resources: z
        .looseObject({
          limits: z.object({ cpus: size, memory: size }).optional(),
          reservations: z
            .looseObject({
              devices: z.array(z.looseObject({ capabilities: z.array(z.string()) })).optional(),
            })
            .optional(),
        })
        .optional(),
    })
    .optional(),
});

const modelSchema = z.object({
  services: z.record(z.string(), serviceSchema),
  networks: z.record(z.string(), table).default({}),
  volumes: z.record(z.string(), table).default({}),
  configs: z.record(z.string(), table).default({}),
  secrets: z.record(z.string(), table).default({}),
});

/** Its strings have `$` doubled, so that Compose can read them again. */
export type Model = z.output<typeof modelSchema>;
export type Service = z.output<typeof serviceSchema>;

export const escaped = (value: string): string => value.replaceAll('$', () => '$$');
export const unescaped = (value: string): string => value.replaceAll('$$', '$');

/** Stands for the host's log folders, which older files mount by Harbor's variables. They become volumes. */
export const HOST_LOGS = '/.trialflow-host-logs';
/** Stands for the image that is built for the agent. */
const MAIN_IMAGE = 'trialflow-main';

function harborVariables({ dir, image, cpus, memoryMb }: Environment): Record<string, string> {
  const logs = Object.entries({ VERIFIER_LOGS: 'verifier', AGENT_LOGS: 'agent', ARTIFACTS: 'artifacts' });
  return {
    CONTEXT_DIR: dir,
    MAIN_IMAGE_NAME: MAIN_IMAGE,
    ...(image !== undefined && { PREBUILT_IMAGE_NAME: image }),
    ...(cpus !== undefined && { CPUS: String(cpus) }),
    ...(memoryMb !== undefined && { MEMORY: `${memoryMb}M` }),
    ...Object.fromEntries(logs.map(([name, folder]) => [`ENV_${name}_PATH`, `/logs/${folder}`])),
    ...Object.fromEntries(logs.map(([name, folder]) => [`HOST_${name}_PATH`, `${HOST_LOGS}/${folder}`])),
  };
}

const dotenvLine = ([name, value]: [string, string]): string =>
  `${name}="${value
    .replace(/[\\"$]/g, '\\$&')
    .replaceAll('\n', '\\n')
    .replaceAll('\r', '\\r')}"\n`;

/** `variables` are all that the file can read. They go in a file, since in Compose's own environment a task's LD_PRELOAD would count. */
export async function readModel(
  file: string,
  environment: Environment,
  variables: Record<string, string>,
  signal?: AbortSignal,
): Promise<Model> {
  const { dir, image, hasDockerfile } = environment;
  const main =
    image === undefined
      ? hasDockerfile && { build: { context: '${CONTEXT_DIR}' } }
      : { image: escaped(image) };
  const scratch = await mkdtemp(join(tmpdir(), 'trialflow-compose-'));
  try {
    const ours = join(scratch, 'variables');
    await writeFile(
      ours,
      Object.entries({ ...variables, ...harborVariables(environment) })
        .map(dotenvLine)
        .join(''),
    );
    const envFiles = [join(dir, '.env'), ours]
      .filter((path) => existsSync(path))
      .flatMap((path) => ['--env-file', path]);
    const { PATH, DOCKER_CONFIG } = clientEnv();
    const printed = await compose(
      [
        '--project-name',
        'task',
        '--project-directory',
        dir,
        ...envFiles,
        '--file',
        '-',
        '--file',
        file,
        'config',
        '--format',
        'json',
      ],
      { input: { services: { [MAIN_SERVICE]: { ...main } } }, env: { PATH, DOCKER_CONFIG }, signal },
    );
    return parseInput(modelSchema, parseJson(printed, file), file);
  } catch (error) {
    throw error instanceof ComposeError
      ? new InputError(`Compose cannot read ${file}: ${error.message}`)
      : error;
  } finally {
    await rm(scratch, { recursive: true, force: true });
  }
}
