/** Which engine is meant, by the client's rules: DOCKER_HOST, else DOCKER_CONTEXT, else the current context. */
import type Docker from 'dockerode';
import { existsSync } from 'node:fs';
import { Agent } from 'node:https';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { z } from 'zod';
import { sha256 } from '../../../core/digest';
import { InputError } from '../../../core/errors';
import { parseInput, parseJson } from '../../../core/parse';
import { readText } from '../../../system/files';
import { variable } from '../../../system/variable';
import { dockerConfig, dockerConfigDir } from '../docker-config';

const contextSchema = z.object({
  Endpoints: z.object({ docker: z.object({ Host: z.url(), SkipTLSVerify: z.boolean().default(false) }) }),
});

export interface Endpoint {
  /** For messages. */
  address: string;
  /** What dockerode needs beside the variables that it reads itself. */
  options: Docker.DockerOptions;
  /** What leads the `docker` command to the same engine. */
  env: { DOCKER_HOST: string } | { DOCKER_CONTEXT: string };
}

function optionsOf(host: URL, tlsDir: string, skipsVerify: boolean): Docker.DockerOptions {
  const { protocol, pathname, hostname, port, username } = host;
  if (protocol === 'unix:') return { socketPath: decodeURIComponent(pathname) };
  if (protocol === 'ssh:')
    return {
      protocol: 'ssh',
      host: hostname,
      port,
      username,
      sshOptions: { agent: variable('SSH_AUTH_SOCK') },
    };
  const [ca, cert, key] = ['ca', 'cert', 'key'].map(
    (name) => readText(join(tlsDir, `${name}.pem`)) ?? undefined,
  );
  if (!ca && !cert && !skipsVerify) return { protocol: 'http', host: hostname, port: port || 2375 };
  const agent = new Agent({ rejectUnauthorized: !skipsVerify });
  // The published types lack `agent`.
  return { protocol: 'https', host: hostname, port: port || 2376, ca, cert, key, ...{ agent } };
}

function contextEndpoint(name: string): Endpoint {
  const [contexts, id] = [join(dockerConfigDir(), 'contexts'), sha256(name)];
  const path = join(contexts, 'meta', id, 'meta.json');
  const meta = readText(path);
  if (meta === null)
    throw new InputError(
      `The Docker context "${name}" is not in ${contexts}. Choose another with "docker context use", or set DOCKER_HOST.`,
    );
  const { Host, SkipTLSVerify } = parseInput(contextSchema, parseJson(meta, path), path).Endpoints.docker;
  return {
    address: `${Host}, of the context "${name}"`,
    options: optionsOf(new URL(Host), join(contexts, 'tls', id, 'docker'), SkipTLSVerify),
    env: { DOCKER_CONTEXT: name },
  };
}

function findEndpoint(): Endpoint {
  const host = variable('DOCKER_HOST');
  if (host !== undefined) return { address: host, options: {}, env: { DOCKER_HOST: host } };
  const context = variable('DOCKER_CONTEXT') ?? dockerConfig().currentContext;
  if (context && context !== 'default') return contextEndpoint(context);
  const desktop = join(homedir(), '.docker', 'run', 'docker.sock');
  const socket = existsSync(desktop) ? desktop : '/var/run/docker.sock';
  return { address: 'its default socket', options: {}, env: { DOCKER_HOST: `unix://${socket}` } };
}

const found = new Map<string, Endpoint>();

/** A process keeps its engine, so that `docker context use` cannot part it from its sandboxes. */
export function endpoint(): Endpoint {
  const key = JSON.stringify([variable('DOCKER_HOST'), variable('DOCKER_CONTEXT'), dockerConfigDir()]);
  const known = found.get(key) ?? findEndpoint();
  found.set(key, known);
  return known;
}
