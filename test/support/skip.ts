import { describe, test } from '@jest/globals';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { whyMissing } from './sandboxes';

/** `describe` and `test`, or, given a reason, forms that skip and print it. For what CI cannot install. */
export function skippingEvenInCi(reason: string | undefined) {
  if (reason === undefined) return { describe, test };
  const announced = (skip) => (title, body) => {
    process.stderr.write(`Skipping "${title}": ${reason}\n`);
    skip(title, body);
  };
  return {
    describe: announced(describe.skip) as typeof describe,
    test: announced(test.skip) as typeof test,
  };
}

/** The same, but TRIALFLOW_TEST_NO_SKIP=1 makes each skip a failing test. */
export function skipping(reason: string | undefined) {
  if (reason === undefined || process.env.TRIALFLOW_TEST_NO_SKIP !== '1') return skippingEvenInCi(reason);
  const failing = (title) =>
    test(title, () => {
      throw new Error(`TRIALFLOW_TEST_NO_SKIP=1 forbids skipping tests, but: ${reason}`);
    });
  return { describe: failing as typeof describe, test: failing as typeof test };
}

/** Reference data that is kept beside the repository, because its licences keep it out. */
export const sharedPath = (...parts: string[]) => join(__dirname, '../../../shared', ...parts);

/** Skips where the data is absent, even in CI. Jest still runs a skipped `describe` body, so read files inside tests. */
export const needsShared = (path: string) =>
  skippingEvenInCi(existsSync(sharedPath(path)) ? undefined : `../shared/${path} is absent`);

export const needsSandbox = (kind: string) => skipping(whyMissing(kind));
