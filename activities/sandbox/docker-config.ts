/** The Docker client's own settings, as far as trialflow must read them itself. */
import { homedir } from 'node:os';
import { join } from 'node:path';
import { z } from 'zod';
import { readText } from '../../system/files';
import { variable } from '../../system/variable';

const configSchema = z.looseObject({
  currentContext: z.string().nullish(),
  auths: z.record(z.string(), z.unknown()).nullish(),
  credsStore: z.string().nullish(),
  credHelpers: z.record(z.string(), z.string()).nullish(),
});

export const dockerConfigDir = (): string =>
  variable('DOCKER_CONFIG') ?? join(variable('HOME') ?? homedir(), '.docker');

/** Like the client, it goes on without a file that it cannot read. */
export function dockerConfig(): z.output<typeof configSchema> {
  const path = join(dockerConfigDir(), 'config.json');
  try {
    return configSchema.parse(JSON.parse(readText(path) ?? '{}'));
  } catch {
    return {};
  }
}
