//! Control messages, and the sealed connection that carries them between daemons.

use crate::{Target, split_mode};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use unisono_daemon::decoders::{ClusterKey, render_metrics, secure};
use unisono_uapi::WIRE_VERSION;
use unisono_uapi::cluster::{Answer, ToNode};
use unisono_uapi::control::{decode, encode};

/// The input is a message's body. It is tried as a whole stream too, for the framing's sake.
fn read<M: Serialize + DeserializeOwned>(body: &[u8]) -> Option<M> {
    if let Ok(Some((_, len))) = decode::<M>(body) {
        assert!(len <= body.len());
    }
    let framed = [&[WIRE_VERSION][..], &(body.len() as u32).to_le_bytes(), body].concat();
    let (message, len) = decode::<M>(&framed).ok()?.expect("the message is whole");
    assert_eq!(len, framed.len());
    let again = encode(&message);
    assert!(encode(&decode::<M>(&again).unwrap().unwrap().0) == again);
    Some(message)
}

/// The longest of each variant that a search finds. Small bytes are valid almost anywhere in postcard.
fn seeds<M: Serialize + DeserializeOwned>() -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let variant = |first: u8| {
        let attempt = |_| {
            let body: Vec<_> =
                [first].into_iter().chain((0..200).map(|_| rng.u8(..5) / 2)).collect();
            read::<M>(&body).map(|message| encode(&message).split_off(5))
        };
        (0..300).filter_map(attempt).max_by_key(Vec::len)
    };
    (0..32).filter_map(variant).collect()
}

pub const fn target<M: Serialize + DeserializeOwned>(name: &'static str) -> Target {
    Target { name, run: |input| read::<M>(input).is_some(), seeds: seeds::<M> }
}

pub const NODE_ANSWER: Target = Target {
    name: "node_answer",
    run: |input| {
        let answer = read::<(u64, Answer)>(input);
        if let Some((_, Answer::Status(status))) = &answer {
            render_metrics(status);
        }
        answer.is_some()
    },
    seeds: seeds::<(u64, Answer)>,
};

/// A daemon is called by a stranger who sends the input, or by a daemon whose records it changes.
async fn answer_a_call(input: &[u8]) -> bool {
    let (has_key, bytes) = split_mode(input);
    let key = ClusterKey::new(b"key");
    let room = 2 * input.len() + 4096;
    let ((caller, mut near), (mut far, callee)) =
        (tokio::io::duplex(room), tokio::io::duplex(room));
    let call = async {
        if has_key {
            let (_, mut sealer) = secure(caller, &key, true).await.expect("the keys are the same");
            sealer.send(&ToNode::Swim(vec![1; 100])).await.expect("there is room");
        }
    };
    let carry = async {
        // The version, the handshake, and then all that the caller says.
        for len in [1, 50].into_iter().filter(|_| has_key) {
            let mut turn = vec![0; len];
            near.read_exact(&mut turn).await?;
            far.write_all(&turn).await?;
            far.read_exact(&mut turn).await?;
            near.write_all(&turn).await?;
        }
        tokio::io::copy(&mut near, &mut far).await?;
        far.write_all(bytes).await?;
        far.shutdown().await
    };
    let answer = async {
        let Ok((mut opener, _)) = secure(callee, &key, false).await else { return 0 };
        let mut heard = 0;
        while opener.next::<ToNode>().await.is_ok() {
            heard += 1;
        }
        heard
    };
    let ((), _, heard) = tokio::join!(call, carry, answer);
    assert_eq!(heard, u32::from(has_key), "a message got in without the key, or was lost");
    has_key || bytes.starts_with(&[WIRE_VERSION])
}

pub const CLUSTER_WIRE: Target = Target {
    name: "cluster_wire",
    run: |input| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(answer_a_call(input))
    },
    seeds: || {
        let record = [&[48, 0][..], &[9; 48]].concat();
        [&[0, WIRE_VERSION][..], &[1]].map(|opening| [opening, &record].concat()).into()
    },
};
