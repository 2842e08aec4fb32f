import { existsSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import type { Deployment } from '../../support/deployment';
import { whyMissing } from '../../support/sandboxes';
import { skipping, skippingEvenInCi } from '../../support/skip';

/** A data directory in which the makers' programs are installed. */
const INSTALLED = process.env.TRIALFLOW_TEST_AGENTS_DIR;

export const isInstalled = (name: string) =>
  !!INSTALLED && existsSync(join(INSTALLED, 'agents', `${name}.json`));

/** Its licence keeps Claude Code out of CI. */
export function needsProgram(name: string, sandbox = 'docker') {
  const lack = isInstalled(name) ? undefined : `${name} is not installed in TRIALFLOW_TEST_AGENTS_DIR`;
  return name === 'claude-code' && lack ? skippingEvenInCi(lack) : skipping(lack ?? whyMissing(sandbox));
}

export function withPrograms(deployment: Deployment) {
  if (INSTALLED) symlinkSync(join(INSTALLED, 'agents'), join(deployment.dataDir, 'agents'));
}
