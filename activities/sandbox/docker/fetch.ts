/**
 * Gets an image into the engine. The `docker` command does it wherever there is one, since it alone knows the user's logins,
 * credential helpers and proxies. A host with only a socket asks the engine.
 */
import type Docker from 'dockerode';
import { join } from 'node:path';
import type { Readable } from 'node:stream';
import { stripVTControlCharacters } from 'node:util';
import { variable } from '../../../system/variable';
import { withTag } from '../container';
import { buildError, pullError, pushError, type ImageFailure } from '../registry';
import { BuildError } from '../sandbox';
import type { BuildContext } from './build-context';
import { clientEnv, runClient, type ClientReply } from './client';
import { nullOn } from './engine';
import { follow } from './progress';

const NO_BUILDX = /buildx component is missing/;
const NO_CLIENT =
  ' Logins are read by the "docker" command, and the worker has none on its PATH that works with this engine. Install it, or load the image into the engine.';

export interface Recipe {
  dir: string;
  /** Relative to `dir`. */
  dockerfile: string;
  buildargs?: Record<string, string>;
  target?: string | undefined;
  platform?: string | undefined;
}

function client(args: string[], signal: AbortSignal, more = {}, input?: Readable): Promise<ClientReply> {
  // A credential helper may need any variable. A builder other than the engine's own would keep the image to itself.
  const env = { ...clientEnv(/^(?!BUILDX_BUILDER$)/), BUILDKIT_PROGRESS: 'plain', ...more };
  return runClient(args, { env, input, signal, tail: 20_000, endsWithWorker: true });
}

/** It may also be too new for the engine. */
const hasClient = async (signal: AbortSignal): Promise<boolean> => (await client(['version'], signal)).ok;

const isTasks = (error: Error): boolean => error instanceof BuildError && error.kind === 'task';

const flag = (name: string, value: string | undefined): string[] => (value ? [`--${name}=${value}`] : []);

export async function pull(
  docker: Docker,
  image: string,
  platform: string | undefined,
  signal: AbortSignal,
): Promise<void> {
  if (await hasClient(signal)) {
    const { ok, stderr } = await client(
      ['pull', '--quiet', ...flag('platform', platform), '--', image],
      signal,
    );
    if (!ok) throw pullError(image, { verdict: stderr.trim().slice(-1000) });
    return;
  }
  // Without a tag the engine would pull every tag of the repository.
  const started = docker.pull(withTag(image), { abortSignal: signal, ...(platform && { platform }) });
  const failure = await follow(started, signal);
  if (failure) throw pullError(image, failure, NO_CLIENT);
}

/** Pushes an image of the engine as `image`. It keeps only its own name, so that pruning that removes it. */
export async function push(own: string, image: string, signal: AbortSignal): Promise<void> {
  const tagged = await client(['tag', own, image], signal);
  const { ok, stderr } = tagged.ok ? await client(['push', '--quiet', image], signal) : tagged;
  await client(['rmi', '--no-prune', image], signal);
  if (!ok) throw pushError(image, { verdict: stderr.trim().slice(-1000) });
}

/** BuildKit prints steps on standard error, and the classic builder on standard output. The verdict comes last. */
export function failureOf({ stdout, stderr }: ClientReply): ImageFailure {
  const lines = stripVTControlCharacters(stderr)
    .split('\n')
    .filter((line) => line.trim() !== '' && !line.startsWith('View build details'));
  const verdict = lines.splice(lines.findLastIndex((line) => /^error:/i.test(line))).join('\n');
  const log = stripVTControlCharacters(stdout).trim() || lines.join('\n');
  return { verdict: verdict.slice(-700), log: log.slice(-1000) };
}

export async function build(
  docker: Docker,
  name: string,
  context: BuildContext,
  { dir, ...recipe }: Recipe,
  signal: AbortSignal,
): Promise<void> {
  const { dockerfile, buildargs = {}, target, platform } = recipe;
  const path = join(dir, dockerfile);
  // Podman has no BuildKit, and its own builder knows the same syntax. Some engines name no components.
  const components = (await docker.version()).Components as Docker.DockerVersion['Components'] | undefined;
  const isPodman = components?.some(({ Name }) => Name.startsWith('Podman')) ?? false;
  const wantsBuildKit = !isPodman && !/^(0|f|false)$/i.test(variable('DOCKER_BUILDKIT') ?? '');
  // On an engine started with --bridge=none, BuildKit must be told to go without a network.
  const networkmode = (await docker.getNetwork('bridge').inspect().catch(nullOn(404))) ? undefined : 'none';

  const byClient = async (withBuildKit: boolean): Promise<Error | undefined> => {
    const args = [
      ...['build', '--force-rm', `--tag=${name}`, `--file=${dockerfile}`],
      ...Object.entries(buildargs).map((pair) => `--build-arg=${pair.join('=')}`),
      ...[flag('target', target), flag('platform', platform), flag('network', networkmode)].flat(),
      // From the files that were hashed, rather than from the folder.
      '-',
    ];
    const reply = await client(
      args,
      signal,
      { DOCKER_BUILDKIT: withBuildKit ? '1' : '0' },
      context.archive(),
    );
    return reply.ok ? undefined : buildError(path, failureOf(reply));
  };
  const byEngine = async (remedy = ''): Promise<Error | undefined> => {
    const started = docker.buildImage(context.archive(), {
      dockerfile,
      buildargs,
      ...(target && { target }),
      ...(platform && { platform }),
      ...(networkmode && { networkmode }),
      t: name,
      forcerm: true,
      version: wantsBuildKit ? '2' : '1',
      abortSignal: signal,
    });
    const failure = await follow(started, signal);
    return failure && buildError(path, failure, remedy);
  };
  const withoutBuildx = async (): Promise<Error | undefined> => {
    const classic = await byClient(false);
    if (!classic || !isTasks(classic)) return classic;
    // The Dockerfile may need BuildKit, which the engine has even so. Asked directly, it has no logins.
    const error = await byEngine();
    return error instanceof BuildError && !isTasks(error)
      ? new BuildError(
          `${classic.message}\nIf the Dockerfile needs BuildKit, install Docker's buildx plugin.`,
        )
      : error;
  };

  let error = await ((await hasClient(signal)) ? byClient(wantsBuildKit) : byEngine(NO_CLIENT));
  if (error && NO_BUILDX.test(error.message)) error = await withoutBuildx();
  if (error) throw error;
}
