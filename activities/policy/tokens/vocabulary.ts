import { randomBytes } from 'node:crypto';
import type { TokenizerFiles } from './tokenizer-files';

/** What we use of @huggingface/tokenizers, whose own types do not resolve under Node's module rules. */
interface Codec {
  pre_tokenizer: PreTokenizer | null;
  encode(text: string, options: { add_special_tokens: boolean }): { ids: number[] };
  decode(ids: number[], options: { clean_up_tokenization_spaces: boolean }): string;
  id_to_token(id: number): string | undefined;
}

type CodecClass = new (json: object, config: object) => Codec;

interface PreTokenizer {
  pattern?: unknown;
  tokenizers?: (PreTokenizer | null)[];
}

export interface ControlToken {
  id: number;
  content: string;
  special: boolean;
}

/** DeepSeek's ｜DSML｜ is the one between bars. */
const MARKUP = /^\s*[<[｜].*[>\]｜]\s*$/s;

/**
 * A tokenizer that tells a template's control tokens from the same characters in a message.
 *
 * The library always matches added tokens, so it is given them under aliases that no text can guess. `quote` hides
 * control tokens from the template; `encode` swaps the ones left for their aliases, and only then undoes the quoting.
 * The whole text is still encoded in one piece, so merges and whitespace rules work across a message's edges.
 */
export class Vocabulary {
  // Letters and digits pass unchanged through tojson, trim and normalizers.
  private readonly secret = randomBytes(12).toString('hex');
  private readonly aliased = new RegExp(`a${this.secret}(\\d+)z`, 'g');
  private readonly quoted = new RegExp(`q${this.secret}(\\d+)z`, 'g');
  private readonly byContent: Map<string, ControlToken>;
  private readonly byId: Map<number, ControlToken>;
  private readonly pattern: RegExp;
  private readonly codec: Codec;

  static async load(files: TokenizerFiles): Promise<Vocabulary> {
    const { Tokenizer } = (await import('@huggingface/tokenizers')) as { Tokenizer: CodecClass };
    return new Vocabulary(files, Tokenizer);
  }

  private constructor(files: TokenizerFiles, Tokenizer: CodecClass) {
    const added = files.tokenizer.added_tokens;
    // The special flag is not enough: Qwen leaves it off <tool_call>. Added words and runs of spaces are plain text.
    const controls = added.filter(
      ({ content, special }) =>
        special || MARKUP.test(content) || (/^\/\w+$/.test(content) && files.template.includes(content)),
    );
    this.byContent = new Map(controls.map((token) => [token.content, token]));
    this.byId = new Map(controls.map((token) => [token.id, token]));
    const longestFirst = [...this.byContent.keys()].sort((a, b) => b.length - a.length);
    this.pattern = new RegExp(longestFirst.map(literally).join('|') || '(?!)', 'g');
    const renamed = added.map((token) =>
      this.byId.has(token.id) ? { ...token, content: this.standIn('a', token.content) } : token,
    );
    this.codec = new Tokenizer({ ...files.tokenizer, added_tokens: renamed }, {});
    useUnicodeSpaces(this.codec.pre_tokenizer);
  }

  control(id: number): ControlToken | undefined {
    return this.byId.get(id);
  }

  /** The control tokens in a text, each with its offset. */
  find(text: string): (ControlToken & { index: number })[] {
    return [...text.matchAll(this.pattern)].flatMap(({ 0: content, index }) => {
      const token = this.byContent.get(content);
      return token ? [{ ...token, index }] : [];
    });
  }

  /** Marks the control tokens in `text` (or only the special ones) as characters, for `encode`. */
  quote(text: string, which: 'all' | 'special' = 'all'): string {
    return text.replace(this.pattern, (content) =>
      which === 'all' || this.byContent.get(content)?.special ? this.standIn('q', content) : content,
    );
  }

  encode(text: string): number[] {
    const aliased = text.replace(this.pattern, (content) => this.standIn('a', content));
    return this.codec.encode(this.restore(aliased, this.quoted), { add_special_tokens: false }).ids;
  }

  decode(ids: number[]): string {
    // A model's embedding table is often padded beyond its vocabulary, and those ids can be sampled.
    const known = ids.filter((id) => this.codec.id_to_token(id) !== undefined);
    if (known.length === 0) return '';
    return this.restore(this.codec.decode(known, { clean_up_tokenization_spaces: false }), this.aliased);
  }

  private standIn(kind: 'a' | 'q', content: string): string {
    return `${kind}${this.secret}${this.byContent.get(content)?.id}z`;
  }

  private restore(text: string, standIns: RegExp): string {
    return text.replace(standIns, (match, id: string) => this.byId.get(Number(id))?.content ?? match);
  }
}

/** JavaScript's \s takes in the byte order mark and leaves out U+0085, unlike that of the reference tokenizer. */
function useUnicodeSpaces(step: PreTokenizer | null): void {
  step?.tokenizers?.forEach(useUnicodeSpaces);
  if (!(step?.pattern instanceof RegExp) || !step.pattern.unicode) return;
  const classes: Record<string, string> = { '\\s': '\\p{White_Space}', '\\S': '\\P{White_Space}' };
  step.pattern = new RegExp(
    step.pattern.source.replace(/\\./g, (escape) => classes[escape] ?? escape),
    step.pattern.flags,
  );
}

function literally(text: string): string {
  return text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&');
}
