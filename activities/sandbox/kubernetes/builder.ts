/** Builds a task's Dockerfile and pushes the image: with BuildKit if there is an address for it, and else with Docker. */
import { join } from 'node:path';
import { findProgram } from '../../../system/programs';
import { variable } from '../../../system/variable';
import { runClient } from '../docker/client';
import { dockerEngine } from '../docker/engine';
import { failureOf, push } from '../docker/fetch';
import { Images } from '../docker/images';
import { buildError, outlastingOutages, pushError } from '../registry';
import { BuildError } from '../sandbox';

export type Builder = (dir: string, image: string, signal: AbortSignal) => Promise<void>;

const NO_BUILDER =
  'Building a Dockerfile needs --buildkit and the buildctl command, or else Docker and its command.';

function assertInstalled(program: string): void {
  if (!findProgram(program))
    throw new BuildError(`"${program}" is not on the worker's PATH. ${NO_BUILDER}`, 'sandbox');
}

export const withBuildKit =
  (address: string): Builder =>
  async (dir, image, signal) => {
    assertInstalled('buildctl');
    const [tlsDir, platform] = [variable('TRIALFLOW_BUILDKIT_TLS_DIR'), variable('DOCKER_DEFAULT_PLATFORM')];
    const args = [
      ...[`--addr=${address}`, ...(tlsDir === undefined ? [] : [`--tlsdir=${tlsDir}`])],
      ...['build', '--progress=plain', '--frontend=dockerfile.v0'],
      ...[`--local=context=${dir}`, `--local=dockerfile=${dir}`],
      ...(platform === undefined ? [] : [`--opt=platform=${platform}`]),
      `--output=type=image,name=${image},push=true`,
    ];
    await outlastingOutages(async () => {
      const call = { program: 'buildctl', env: process.env, signal, tail: 20_000, endsWithWorker: true };
      const reply = await runClient(args, call);
      if (reply.ok) return;
      const failure = failureOf(reply);
      if (failure.verdict.includes('failed to list workers'))
        throw new Error(`Cannot reach BuildKit at ${address}: ${failure.verdict}`);
      throw /failed to solve: failed to push /.test(failure.verdict)
        ? pushError(image, failure)
        : buildError(join(dir, 'Dockerfile'), failure);
    }, signal);
  };

/** `ledger` is as for `Images`. The engine keeps each image until it is pruned. */
export const dockerImages = (ledger: string): Images => new Images(dockerEngine(), ledger);

export const withDocker =
  (ledger: string): Builder =>
  async (dir, image, signal) => {
    assertInstalled('docker');
    const built = await dockerImages(ledger).built({ dir, dockerfile: 'Dockerfile' }, signal);
    await outlastingOutages(() => push(built, image, signal), signal);
  };
