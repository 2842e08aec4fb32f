import { readFileSync } from 'node:fs';

/** Without zod, which would slow every command's start. */
export const { version: VERSION } = JSON.parse(
  readFileSync(require.resolve('trialflow/package.json'), 'utf8'),
) as { version: string };
