/** Docker's logins for the programs that pull without Docker: skopeo reads no `credsStore`, and Apptainer no DOCKER_CONFIG. */
import { execFile } from 'node:child_process';
import { existsSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { z } from 'zod';
import { variable } from '../../../system/variable';
import { dockerConfig } from '../docker-config';

/** The name under which Docker keeps a login for its Hub. */
const HUB = 'https://index.docker.io/v1/';

const credentialSchema = z.object({ Username: z.string(), Secret: z.string().min(1) });

function registryOf(image: string): string {
  const host = /^(localhost|[^/]*[.:][^/]*)\//.exec(image)?.[1];
  return host === undefined || /^(index\.)?docker\.io$/.test(host) ? HUB : host;
}

/** An entry for `auths`. A store that has none, or does not work here, must not stop a public image. */
async function stored(store: string, registry: string, signal: AbortSignal): Promise<object | undefined> {
  try {
    const asking = promisify(execFile)(`docker-credential-${store}`, ['get'], { signal, env: process.env });
    asking.child.stdin?.on('error', () => undefined).end(registry);
    const { Username, Secret } = credentialSchema.parse(JSON.parse((await asking).stdout));
    return Username === '<token>'
      ? { auth: btoa('<token>:'), identitytoken: Secret }
      : { auth: Buffer.from(`${Username}:${Secret}`).toString('base64') };
  } catch {
    signal.throwIfAborted();
    return undefined;
  }
}

/** The variables that give them the login for `image`, by a file in the private folder `dir`. A login of their own still wins. */
export async function loginsFor(image: string, dir: string, signal: AbortSignal): Promise<NodeJS.ProcessEnv> {
  const { auths, credsStore, credHelpers } = dockerConfig();
  if (!auths && !credsStore && !credHelpers) return {};
  const registry = registryOf(image);
  const login = credsStore ? await stored(credsStore, registry, signal) : undefined;
  const file = join(dir, 'config.json');
  const config = { auths: { ...auths, ...(login && { [registry]: login }) }, credHelpers };
  await writeFile(file, JSON.stringify(config), { mode: 0o600 });
  const apptainerDir = variable('APPTAINER_CONFIGDIR') ?? join(homedir(), '.apptainer');
  const hasOwn = variable('APPTAINER_AUTH_FILE') ?? existsSync(join(apptainerDir, 'docker-config.json'));
  return { DOCKER_CONFIG: dir, ...(!hasOwn && { APPTAINER_AUTH_FILE: file }) };
}
