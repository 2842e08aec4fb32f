/** What a sandbox is made from, by Harbor's rules of precedence. */
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import type { EnvironmentConfig, Healthcheck, McpServer, StepConfig, TaskConfig } from './config';

/** Everything, nothing, or only these hosts: names, names under "*.", addresses and ranges. */
export type Network = boolean | string[];

export interface Environment {
  /** The build context. */
  dir: string;
  hasDockerfile: boolean;
  composeFile?: string;
  image?: string;
  /** Whether the files of `dir` go into the working directory, as they do where nothing is built from them. */
  copiesFiles: boolean;
  workdir?: string;
  cpus?: number;
  memoryMb?: number;
  storageMb?: number;
  gpus?: number;
  gpuTypes: string[];
  /** What it can reach as it starts. */
  network: Network;
  /** Whether an agent or a verifier that runs in it has another network mode than that. */
  switchesNetwork: boolean;
  /** Whether any of those is an allowlist. */
  hasAllowlist: boolean;
  env: Record<string, string>;
  healthcheck?: Healthcheck;
  mcpServers: McpServer[];
  skillsDir?: string;
}

export const COMPOSE_FILE = 'docker-compose.yaml';

const isBuilt = (dir: string): boolean =>
  ['Dockerfile', COMPOSE_FILE].some((name) => existsSync(join(dir, name)));

/** Undefined if the table sets no mode. As in Harbor, an empty allowlist allows nothing. */
function networkIn({
  network_mode,
  allowed_hosts,
}: Pick<EnvironmentConfig, 'network_mode' | 'allowed_hosts'>): Network | undefined {
  if (network_mode !== 'allowlist') return network_mode && network_mode === 'public';
  return allowed_hosts.length > 0 && [...new Set(allowed_hosts)].sort();
}

export const baselineNetwork = (config: EnvironmentConfig): Network =>
  networkIn(config) ?? config.allow_internet !== false;

/** Undefined if the phase keeps its sandbox's mode. */
export function phaseNetwork(
  config: TaskConfig,
  step: StepConfig | undefined,
  phase: 'agent' | 'verifier',
): Network | undefined {
  return (step && networkIn(step[phase])) ?? networkIn(config[phase]);
}

/** Notes the networks of the phases that run in an environment. */
export function planNetworks(environment: Environment, phases: Network[]): void {
  environment.switchesNetwork = phases.some((network) => !isDeepStrictEqual(network, environment.network));
  environment.hasAllowlist = [environment.network, ...phases].some((network) => Array.isArray(network));
}

export function environmentOf(config: EnvironmentConfig, dir: string): Environment {
  return {
    dir,
    hasDockerfile: existsSync(join(dir, 'Dockerfile')),
    composeFile: existsSync(join(dir, COMPOSE_FILE)) ? join(dir, COMPOSE_FILE) : undefined,
    image: config.docker_image,
    copiesFiles: config.docker_image !== undefined && existsSync(dir) && !isBuilt(dir),
    workdir: config.workdir,
    cpus: config.cpus,
    memoryMb: config.memory_mb ?? config.memory,
    storageMb: config.storage_mb ?? config.storage,
    gpus: config.gpus,
    gpuTypes: config.gpu_types,
    network: baselineNetwork(config),
    switchesNetwork: false,
    hasAllowlist: false,
    env: config.env,
    healthcheck: config.healthcheck,
    mcpServers: config.mcp_servers,
    skillsDir: config.skills_dir,
  };
}

/** The sandbox of a verifier that has its own. An image that was made for it holds the tests; the agent's does not. */
export function separateVerifier(
  dir: string,
  config: TaskConfig,
  step: StepConfig | undefined,
): { environment: Environment; holdsTests: boolean } | undefined {
  const levels = [
    ...(step ? [{ ...step.verifier, tests: join(dir, 'steps', step.name, 'tests') }] : []),
    { ...config.verifier, tests: join(dir, 'tests') },
  ];
  const deciding = levels.find((level) => level.environment_mode ?? level.environment);
  if (!deciding || deciding.environment_mode === 'shared') return undefined;

  // Harbor runs no healthcheck there. One that is inherited would wait for the agent's services.
  const settings = {
    ...(levels.find((level) => level.environment)?.environment ?? config.environment),
    healthcheck: undefined,
  };
  const own = levels.find((level) => level.environment?.docker_image ?? isBuilt(level.tests));
  if (!own) {
    const { docker_image } = config.environment;
    return {
      environment: environmentOf({ ...settings, docker_image }, join(dir, 'environment')),
      holdsTests: false,
    };
  }
  const environment = environmentOf({ ...settings, docker_image: own.environment?.docker_image }, own.tests);
  return { environment: { ...environment, copiesFiles: false }, holdsTests: true };
}
