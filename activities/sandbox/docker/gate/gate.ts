/**
 * A sandbox with an allowlist has no network of its own. It lives in that of a gate: a container that holds the rules,
 * and the privilege to change them, and that goes on without a worker. See image/gate.py.
 */
import type Docker from 'dockerode';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { text } from 'node:stream/consumers';
import { variable } from '../../../../system/variable';
import type { Network } from '../../../task/environment';
import { BuildError, SandboxLostError } from '../../sandbox';
import { nullOn, removeContainer } from '../engine';
import type { Images } from '../images';
import { having, LABEL } from '../labels';

const DEFAULT_BASE = 'debian:bookworm-slim';
const PROGRAM = ['python3', '-I', '/gate.py'];

/** A raw socket would pass the rules by, so what lives behind a gate loses NET_RAW. */
export const CAPABILITIES = { gate: ['NET_ADMIN'], dropped: ['NET_RAW'] };

/** `platform` is the engine's own, since nftables cannot be emulated. */
export function gateImage(images: Images, platform: string, signal: AbortSignal): Promise<string> {
  const BASE = variable('TRIALFLOW_GATE_IMAGE') ?? DEFAULT_BASE;
  return images
    .built({ dir: join(__dirname, 'image'), dockerfile: 'Dockerfile', buildargs: { BASE }, platform }, signal)
    .catch((error: unknown) => {
      if (!(error instanceof BuildError)) throw error;
      throw new BuildError(
        `A network allowlist needs an image with nftables and Python 3.9 or later, and this host cannot make one from ${BASE}. Name one in TRIALFLOW_GATE_IMAGE. ${error.message}`,
        'sandbox',
      );
    });
}

/** Without `resolvers` it asks those of its container. `hasPeers` leaves a Compose project's own networks open. */
export const gateCommand = (expiresAt: number, hasPeers = false, resolvers: string[] = []): string[] => [
  ...PROGRAM,
  'serve',
  JSON.stringify({ expires: expiresAt / 1000, has_peers: hasPeers, resolvers }),
];

/** All that a container or an exec prints. */
function printed(docker: Docker, stream: NodeJS.ReadableStream): Promise<string> {
  const output = new PassThrough();
  docker.modem.demuxStream(stream, output, output);
  stream.on('end', () => output.end()).on('error', (error: Error) => output.destroy(error));
  return text(output);
}

/** The resolvers that the engine gives a container. On a Compose network they hide behind the engine's own. */
export async function engineResolvers(
  docker: Docker,
  image: string,
  labels: Record<string, string>,
): Promise<string[]> {
  const container = await docker.createContainer({
    Image: image,
    Cmd: ['cat', '/etc/resolv.conf'],
    Labels: labels,
  });
  try {
    const output = printed(docker, await container.attach({ stream: true, stdout: true }));
    await container.start();
    return [...(await output).matchAll(/^nameserver\s+(\S+)/gm)].map(([, address = '']) => address);
  } finally {
    await removeContainer(docker, container.id);
  }
}

const listGates = (
  docker: Docker,
  labels: Record<string, string>,
  all: boolean,
): Promise<Docker.ContainerInfo[]> =>
  docker.listContainers({ all, filters: having({ ...labels, [LABEL.gate]: 'true' }) });

/** The gates of one sandbox: one, or one for each service of a project that has a way out. */
export class Gates {
  constructor(
    private readonly docker: Docker,
    private readonly labels: Record<string, string>,
    private readonly count: number,
  ) {}

  /** Safe to repeat. Connections that `network` does not allow are cut. */
  async set(network: Network): Promise<void> {
    const Cmd = [...PROGRAM, 'set', JSON.stringify(network)];
    const tell = async ({ Id }: Docker.ContainerInfo): Promise<void> => {
      const exec = await this.docker.getContainer(Id).exec({ Cmd, AttachStdout: true, AttachStderr: true });
      const said = (await printed(this.docker, await exec.start({}))).trim();
      if (said !== 'ok')
        throw new Error(
          `Cannot enforce the network allowlist, which needs nftables in the engine's kernel: ${said.slice(0, 500) || 'its gate ended'}`,
        );
    };
    await Promise.all((await this.assertIntact()).map(tell));
  }

  /** Without its gate a sandbox has no network at all. Nothing inside it can end one. */
  async assertIntact(): Promise<Docker.ContainerInfo[]> {
    const running = await listGates(this.docker, this.labels, false);
    if (running.length < this.count)
      throw new SandboxLostError('the gate of its network allowlist has ended');
    return running;
  }
}

/** Until its first `set` a gate stops nothing, so this comes before anything starts behind one. */
export async function startGates(
  docker: Docker,
  labels: Record<string, string>,
  network: Network,
): Promise<void> {
  const made = await listGates(docker, labels, true);
  for (const { Id } of made) await docker.getContainer(Id).start().catch(nullOn(304));
  await new Gates(docker, labels, made.length).set(network);
}
