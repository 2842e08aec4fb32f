import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { codeOf, InputError, messageOf } from '../../../core/errors';
import { fromTiktoken, TIKTOKEN_FILES } from './tiktoken';

const tokenizerSchema = z.looseObject({
  added_tokens: z.array(
    z.looseObject({ id: z.int(), content: z.string(), special: z.boolean().default(false) }),
  ),
});
const namedToken = z.union([
  z.string(),
  z.object({ content: z.string() }).transform((token) => token.content),
]);
const configSchema = z.looseObject({
  chat_template: z
    .union([z.string(), z.array(z.object({ name: z.string(), template: z.string() }))])
    .nullish(),
  added_tokens_decoder: z.record(z.string(), z.looseObject({})).catch({}).optional(),
});
const generationSchema = z.object({ eos_token_id: z.union([z.int(), z.array(z.int())]).nullish() });

export interface TokenizerFiles {
  tokenizer: z.infer<typeof tokenizerSchema>;
  template: string;
  /** `bos_token`, `eos_token` and the like, which templates use as variables. */
  namedTokens: Record<string, string>;
  stopIds: number[];
}

/** Reads a folder in the layout of `save_pretrained`. `name` is for errors. */
export async function readTokenizerFiles(dir: string, name: string): Promise<TokenizerFiles> {
  const refuse = (why: string): InputError => new InputError(`The tokenizer "${name}" ${why}`);
  const text = (file: string): Promise<string | undefined> =>
    readFile(join(dir, file), 'utf8').catch((error: unknown) => {
      if (codeOf(error) === 'ENOENT') return undefined;
      throw error;
    });
  const json = async <T>(file: string, schema: z.ZodType<T>): Promise<T | undefined> => {
    const source = await text(file);
    try {
      return source === undefined ? undefined : schema.parse(JSON.parse(source));
    } catch (error) {
      const why = error instanceof z.ZodError ? z.prettifyError(error) : 'it is not JSON';
      throw refuse(`has an unreadable ${file}: ${why}. Copy it from the model again`);
    }
  };

  const config = (await json('tokenizer_config.json', configSchema)) ?? {};
  const converted = async (): Promise<TokenizerFiles['tokenizer']> => {
    const [ranks, code] = await Promise.all(TIKTOKEN_FILES.map(text));
    if (ranks === undefined || code === undefined)
      throw refuse("has no tokenizer.json. Write one with transformers' save_pretrained");
    try {
      return tokenizerSchema.parse(fromTiktoken(ranks, code, config.added_tokens_decoder ?? {}));
    } catch (error) {
      throw refuse(`has no tokenizer.json, and none can be made: ${messageOf(error)}`);
    }
  };
  const tokenizer = (await json('tokenizer.json', tokenizerSchema)) ?? (await converted());
  const generation = await json('generation_config.json', generationSchema);

  const inline = config.chat_template;
  const template =
    (await text('chat_template.jinja')) ??
    (Array.isArray(inline) ? inline.find((entry) => entry.name === 'default')?.template : inline);
  if (!template)
    throw refuse('has no chat template. Add chat_template.jinja, or use the instruction-tuned model');

  const namedTokens: Record<string, string> = {};
  for (const [key, value] of Object.entries(config)) {
    const token = key.endsWith('_token') ? namedToken.safeParse(value).data : undefined;
    if (token !== undefined) namedTokens[key] = token;
  }
  const eos = tokenizer.added_tokens.find((token) => token.content === namedTokens.eos_token);
  const stopIds = [...new Set([generation?.eos_token_id ?? [], eos?.id ?? []].flat())];
  return { tokenizer, template, namedTokens, stopIds };
}
