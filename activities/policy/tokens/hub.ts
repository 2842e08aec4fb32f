import { existsSync } from 'node:fs';
import { mkdir, mkdtemp, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { fetch } from 'undici';
import { InputError } from '../../../core/errors';
import { renameUnlessThere } from '../../../system/files';
import { variable } from '../../../system/variable';
import { dispatcher, withoutTrailingSlash } from '../http';
import { TIKTOKEN_FILES } from './tiktoken';

const OPTIONAL_FILES = ['tokenizer_config.json', 'chat_template.jinja', 'generation_config.json'];
const DOWNLOAD_TIMEOUT_MS = 120_000;

/** The folder with a hub model's tokenizer, downloaded on first use. It appears whole or not at all. */
export async function downloadTokenizer(id: string, dataDir: string): Promise<string> {
  const dir = join(dataDir, 'hub', encodeURIComponent(id));
  if (existsSync(dir)) return dir;
  await mkdir(dirname(dir), { recursive: true });
  const partial = await mkdtemp(join(dirname(dir), '.partial-'));
  try {
    const save = async (file: string): Promise<boolean> => {
      const body = await download(id, file);
      if (body) await writeFile(join(partial, file), body, { flush: true });
      return body !== undefined;
    };
    if (!(await save('tokenizer.json')))
      for (const file of TIKTOKEN_FILES) if (!(await save(file))) throw missing(id, 404, 'tokenizer.json');
    for (const file of OPTIONAL_FILES) await save(file);
    await renameUnlessThere(partial, dir);
    return dir;
  } finally {
    await rm(partial, { recursive: true, force: true });
  }
}

async function download(id: string, file: string): Promise<Buffer | undefined> {
  const endpoint = withoutTrailingSlash(variable('HF_ENDPOINT') ?? 'https://huggingface.co');
  const token = process.env.HF_TOKEN;
  const fault = (why: string, cause?: unknown): Error =>
    new Error(`Could not download ${file} of the tokenizer "${id}": ${why}`, { cause });
  const unreachable = (error: Error): never => {
    throw fault(error.cause instanceof Error ? error.cause.message : error.message, error);
  };

  const response = await fetch(`${endpoint}/${id}/resolve/main/${file}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    dispatcher,
    signal: AbortSignal.timeout(DOWNLOAD_TIMEOUT_MS),
  }).catch(unreachable);
  const body = Buffer.from(await response.arrayBuffer().catch(unreachable));
  const { ok, status } = response;
  if (ok) {
    // A proxy's error page would otherwise stay in the cache for good.
    if (file.endsWith('.json') && !/^\s*\{/.test(body.toString('utf8', 0, 100)))
      throw fault('the answer is not JSON');
    return body;
  }
  if (status === 404) return undefined;
  if (![401, 403].includes(status)) throw fault(`HTTP ${status}`);
  throw missing(id, status, file);
}

function missing(id: string, status: number, file: string): InputError {
  return new InputError(
    `There is no tokenizer "${id}": the hub answered ${status} for its ${file}. ` +
      'Set policy.tokenizer to a hub id or a folder in --tokenizers-dir, or set HF_TOKEN for a gated model',
  );
}
