import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { InputError, messageOf } from '../../../core/errors';
import type { PolicySpec } from '../../../core/request';
import { ChatTemplate } from './chat-template';
import type { ChatTokenizer } from './chat-tokenizer';
import { downloadTokenizer } from './hub';
import { TemplateTokenizer } from './template-tokenizer';
import { readTokenizerFiles, type TokenizerFiles } from './tokenizer-files';
import { Vocabulary } from './vocabulary';

export interface TokenizerPlaces {
  tokenizersDir: string | undefined;
  /** For downloads. */
  dataDir: string;
}

interface Loaded {
  files: TokenizerFiles;
  vocabulary: Vocabulary;
}

const HUB_ID = /^\w[\w.-]*(\/\w[\w.-]*)?$/;

// A vocabulary is large, so all the options of one template share it.
const vocabularies = new Map<string, Promise<Loaded>>();
const tokenizers = new Map<string, Promise<ChatTokenizer>>();

/** Loads once in each process. Throws an InputError if there is no such tokenizer, or its template cannot be extended safely. */
export function loadTokenizer(
  name: string,
  options: PolicySpec['template_options'],
  places: TokenizerPlaces,
): Promise<ChatTokenizer> {
  const source = JSON.stringify([name, places.tokenizersDir, places.dataDir]);
  return once(tokenizers, source + JSON.stringify(options ?? {}), async () => {
    const { files, vocabulary } = await once(vocabularies, source, () => loadVocabulary(name, places));
    try {
      const template = new ChatTemplate(files.template, { ...files.namedTokens, ...options });
      return new TemplateTokenizer(name, vocabulary, template, files.stopIds);
    } catch (error) {
      // The user will mend the folder and try again.
      vocabularies.delete(source);
      throw new InputError(
        `The chat template of "${name}" cannot be extended safely: ${messageOf(error)}. ` +
          'Put a corrected copy in --tokenizers-dir, or use policy.api "chat"',
      );
    }
  });
}

async function loadVocabulary(name: string, places: TokenizerPlaces): Promise<Loaded> {
  const files = await readTokenizerFiles(await locate(name, places), name);
  const vocabulary = await Vocabulary.load(files).catch((error: unknown) => {
    throw new InputError(
      `The tokenizer "${name}" has a tokenizer.json that cannot be used: ${messageOf(error)}`,
    );
  });
  return { files, vocabulary };
}

async function locate(name: string, { tokenizersDir, dataDir }: TokenizerPlaces): Promise<string> {
  if (tokenizersDir !== undefined && !name.split('/').includes('..')) {
    const dir = join(tokenizersDir, name);
    if ((await stat(dir).catch(() => undefined))?.isDirectory()) return dir;
  }
  if (HUB_ID.test(name)) return downloadTokenizer(name, dataDir);
  throw new InputError(
    `There is no tokenizer "${name}". Set policy.tokenizer to a folder in --tokenizers-dir, or a hub id`,
  );
}

/** Failures are forgotten, so that a retry can succeed. */
function once<T>(cache: Map<string, Promise<T>>, key: string, make: () => Promise<T>): Promise<T> {
  let value = cache.get(key);
  if (!value) {
    value = make();
    cache.set(key, value);
    value.catch(() => cache.delete(key));
  }
  return value;
}
