//! The `tokenizers` crate.

use std::ffi::c_void;
use std::sync::Arc;

use tokenizers::{Decoder, Model, OffsetType, PreTokenizer, Tokenizer};

use crate::{Reply, Result, View};

pub struct TokenizerHandle(pub Arc<Tokenizer>);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_tokenizer_open(
    json: View<u8>,
    split_special_tokens: bool,
    opened: *mut *mut TokenizerHandle,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let mut tokenizer = Tokenizer::from_bytes(json.items())?;
        tokenizer.set_encode_special_tokens(split_special_tokens);
        unsafe { *opened = Box::into_raw(Box::new(TokenizerHandle(Arc::new(tokenizer)))) };
        Ok("")
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_tokenizer_close(tokenizer: *mut TokenizerHandle) {
    drop(unsafe { Box::from_raw(tokenizer) });
}

/// Answers with an array of token ids.
#[unsafe(no_mangle)]
pub extern "C" fn moebius_tokenizer_encode(
    handle: &TokenizerHandle,
    text: View<u8>,
    special: bool,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let encoding = handle.0.encode_fast(text.text()?, special)?;
        Ok(encoding.get_ids().iter().flat_map(|id| id.to_ne_bytes()).collect::<Vec<_>>())
    })
}

/// Answers with an array of `size_t`: the character at which each token of the encoded text starts.
#[unsafe(no_mangle)]
pub extern "C" fn moebius_tokenizer_locate(
    handle: &TokenizerHandle,
    text: View<u8>,
    special: bool,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let (tokenizer, text) = (&handle.0, text.text()?);
        // Takes the steps of `encode` one by one, because its last may move a token's start past its spaces.
        let mut words = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| tokenizer.get_model().tokenize(word.get()))?;
        let bare = words.into_encoding(None, 0, OffsetType::Char)?;
        let mut starts: Vec<usize> = bare.get_offsets().iter().map(|&(start, _)| start).collect();

        let whole = tokenizer.post_process(bare, None, special)?;
        let added_before = whole.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
        starts.splice(..0, vec![0; added_before]);
        starts.resize(whole.len(), text.chars().count());
        Ok(starts.iter().flat_map(|start| start.to_ne_bytes()).collect::<Vec<_>>())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moebius_tokenizer_decode(
    handle: &TokenizerHandle,
    ids: View<u32>,
    special: bool,
    reply: Reply,
) -> bool {
    reply.with(|| handle.0.decode(ids.items(), !special))
}

#[unsafe(no_mangle)]
pub extern "C" fn moebius_tokenizer_piece(handle: &TokenizerHandle, id: u32, reply: Reply) -> bool {
    reply.with(|| Ok(handle.0.id_to_token(id).unwrap_or_default()))
}

/// Answers with an array of token ids, which is empty if the vocabulary lacks the piece.
#[unsafe(no_mangle)]
pub extern "C" fn moebius_tokenizer_find(handle: &TokenizerHandle, piece: View<u8>, reply: Reply) -> bool {
    reply.with(|| Ok(handle.0.token_to_id(piece.text()?).into_iter().flat_map(u32::to_ne_bytes).collect::<Vec<_>>()))
}

/// Visits the whole vocabulary, in no order.
#[unsafe(no_mangle)]
pub extern "C" fn moebius_tokenizer_visit(
    handle: &TokenizerHandle,
    context: *mut c_void,
    visit: extern "C" fn(context: *mut c_void, token: u32, bytes: View<u8>, special: bool),
    reply: Reply,
) -> bool {
    reply.with(|| {
        let tokenizer = &handle.0;
        let byte_level = decode_mid_text(tokenizer, "\u{120}")? == " ";
        for (piece, id) in tokenizer.get_vocab(true) {
            // An added token may be decoded as the normalizer spells it.
            let spelled = tokenizer.id_to_token(id).unwrap_or_default();
            let bytes = if byte_level { byte_level_bytes(&spelled) } else { piece_bytes(tokenizer, &spelled)? };
            visit(context, id, View::of(&bytes), tokenizer.get_added_vocabulary().is_special_token(&piece));
        }
        Ok("")
    })
}

/// Decoders drop the space that opens a text, so the piece goes after another.
fn decode_mid_text(tokenizer: &Tokenizer, piece: &str) -> Result<String> {
    let Some(decoder) = tokenizer.get_decoder() else { return Ok(format!(" {piece}")) };
    let text = decoder.decode(vec!["a".into(), piece.into()])?;
    Ok(text.strip_prefix('a').unwrap_or(&text).into())
}

/// The crate decodes only to text, which loses a part of a character; SentencePiece spells such a byte `<0xE2>`.
fn piece_bytes(tokenizer: &Tokenizer, piece: &str) -> Result<Vec<u8>> {
    let text = decode_mid_text(tokenizer, piece)?;
    let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    Ok(match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) if text == "\u{FFFD}" => vec![byte],
        _ => text.into_bytes(),
    })
}

/// Byte-level BPE spells a printable byte as itself and the others, in order, from U+0100 on.
fn byte_level_bytes(piece: &str) -> Vec<u8> {
    let byte = |character: char| match u32::from(character) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    };
    piece.chars().map(byte).collect::<Option<_>>().unwrap_or_else(|| piece.into())
}
