import { spawnSync } from 'node:child_process';
import { skipping } from './skip';

export { startS3 } from './s3-server';

const isMissing = spawnSync('weed', ['version']).error !== undefined;
export const { describe: describeS3 } = skipping(isMissing ? 'SeaweedFS ("weed") is not on PATH' : undefined);
